"""A small OAuth server whose user always consents: registration, the code flow with PKCE, and
access tokens whose audience is the resource that was asked for."""

import base64
import hashlib
import os
import secrets
import time
from urllib.parse import urlencode

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from flask import Flask, redirect, request

port = int(os.environ["PORT"])
issuer = f"http://127.0.0.1:{port}"
key = ec.generate_private_key(ec.SECP256R1())
app = Flask(__name__)
codes = {}


@app.get("/.well-known/oauth-authorization-server")
def metadata():
    return {
        "issuer": issuer,
        "authorization_endpoint": f"{issuer}/authorize",
        "token_endpoint": f"{issuer}/token",
        "registration_endpoint": f"{issuer}/register",
        "response_types_supported": ["code"],
        "code_challenge_methods_supported": ["S256"],
    }


@app.get("/keys")
def keys():
    return {"keys": [jwt.get_algorithm_by_name("ES256").to_jwk(key.public_key(), as_dict=True)]}


@app.post("/register")
def register():
    return request.json | {"client_id": "client", "token_endpoint_auth_method": "none"}, 201


@app.get("/authorize")
def authorize():
    assert request.args["scope"] == "agents"
    code = secrets.token_hex()
    codes[code] = request.args
    query = urlencode({"code": code, "state": request.args["state"]})
    return redirect(f"{request.args['redirect_uri']}?{query}")


@app.post("/token")
def token():
    asked = codes.pop(request.form["code"])
    digest = hashlib.sha256(request.form["code_verifier"].encode()).digest()
    assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == asked["code_challenge"]
    claims = {
        "iss": issuer,
        "sub": "alice",
        "aud": asked["resource"],
        "exp": int(time.time()) + 600,
    }
    signed = jwt.encode(claims, key, "ES256", headers={"typ": "at+jwt"})
    return {"access_token": signed, "token_type": "Bearer", "expires_in": 600}


app.run(port=port)
