"""uvicorn with a short keep-alive time, and its access log on."""

import itertools
import os

import uvicorn
from fastapi import FastAPI, Request

app = FastAPI()
payments = itertools.count(1)


@app.post("/port")
async def port(request: Request):
    return request.client.port


@app.post("/pay")
async def pay():
    return next(payments)


uvicorn.run(app, port=int(os.environ["PORT"]), timeout_keep_alive=2)
