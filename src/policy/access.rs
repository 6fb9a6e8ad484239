//! Who may call: `policy.deny` and `policy.allow`, then the required claims, then Rego. Each can only refuse.

use std::sync::Arc;

use http::Method;
use serde_json::{Map, Value, json};

use super::{
    Arguments, claims,
    rego::{Program, Rego},
};
use crate::{
    config::{self, Live, PolicySettings, Settings},
    protocol::{
        AgentName, Capability, Code, Intent, NamePattern, Problem, Profile, RoutePath,
        delegation::Delegation,
    },
};

pub struct Access {
    own: AgentName,
    allow: Vec<NamePattern>,
    deny: Vec<NamePattern>,
    gateways: Vec<NamePattern>,
    roles: Vec<(String, Vec<NamePattern>)>,
    rego: Option<Rego>,
}

#[derive(Clone, Copy)]
pub struct Caller<'c> {
    /// The TLS peer.
    pub name: &'c AgentName,
    /// A token's claims, if the peer is a configured gateway that vouches for them. The caller
    /// then has these and none of the gateway's roles.
    pub claims: Option<&'c Map<String, Value>>,
    /// Claims that the agent has granted it for this call's session.
    pub grants: &'c [String],
}

/// What a caller is trying to do.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub caller: Caller<'a>,
    pub delegation: Option<&'a Delegation>,
    pub depth: u16,
    /// `None` for an agent that declares no capabilities, and for health and discovery.
    pub capability: Option<&'a Capability>,
    pub intent: Option<Intent>,
    pub method: &'a Method,
    pub path: &'a RoutePath,
    /// The path as the agent will get it.
    pub spelled: &'a str,
}

impl Attempt<'_> {
    /// The path as a strict server reads it, if that may be something else than a lax one does.
    /// An exact path of the capability means one thing only.
    fn strict_path(&self) -> Option<String> {
        let is_declared = self.capability.is_some_and(|declared| declared.is_at(self.path));
        Some(RoutePath::strictly(self.spelled))
            .filter(|strict| !is_declared && strict != self.path.as_str())
    }
}

impl Access {
    /// The `policy` section, read again whenever the settings file changes.
    pub fn follow(settings: &Settings) -> anyhow::Result<Live<Self>> {
        let own = settings.agent.name()?;
        let Some(file) = &settings.file else {
            return Ok(Live::fixed(Self::new(&own, &settings.policy)?));
        };
        Live::follow("policy settings", file, move |file| {
            Self::new(&own, &config::load_settings(Some(file))?.policy)
        })
    }

    /// Why newer Rego files are not in use.
    pub fn problem(&self) -> Option<String> {
        self.rego.as_ref()?.problem()
    }

    /// Fails if the Rego files are faulty. They are then reloaded for as long as this lives.
    fn new(own: &AgentName, settings: &PolicySettings) -> anyhow::Result<Self> {
        let rego = settings.rego.as_deref().map(|path| Rego::load(path, settings.rego_timeout));
        Ok(Self {
            own: own.clone(),
            allow: settings.allow.clone().unwrap_or_else(|| vec![NamePattern::neighbours_of(own)]),
            deny: settings.deny.clone(),
            gateways: settings.gateways.clone(),
            roles: settings.roles.clone().into_iter().collect(),
            rego: rego.transpose()?,
        })
    }

    /// Whether this peer may call at all. One that may not learns nothing of the agent's paths.
    pub fn admit(&self, peer: &AgentName) -> Result<(), Problem> {
        let own = &self.own;
        if self.deny.iter().any(|pattern| pattern.matches(peer)) {
            return Err(forbid(format!(
                "{peer} may not call {own}: it is in policy.deny of {own}"
            )));
        }
        if self.allow.iter().any(|pattern| pattern.matches(peer)) {
            return Ok(());
        }
        Err(forbid(format!("{peer} may not call {own}: add \"{peer}\" to policy.allow of {own}")))
    }

    /// Only a gateway may vouch for claims, and it always must: its callers would otherwise share
    /// its own name, and with it their sessions and results.
    pub fn check_vouching(&self, peer: &AgentName, vouches: bool) -> Result<(), Problem> {
        let own = &self.own;
        match (vouches, self.gateways.iter().any(|pattern| pattern.matches(peer))) {
            (true, false) => Err(forbid(format!(
                "{peer} may not vouch for a token: add \"{peer}\" to policy.gateways of {own}"
            ))),
            (false, true) => Err(forbid(format!(
                "{peer} called without a token's claims: list only gateways in policy.gateways of {own}"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the claims that `agent` vouches for count here, however many hops away it is.
    pub fn is_gateway(&self, agent: &AgentName) -> bool {
        let is_in = |list: &[NamePattern]| list.iter().any(|pattern| pattern.matches(agent));
        is_in(&self.gateways) && !is_in(&self.deny)
    }

    /// Whether an admitted caller may make this call.
    pub async fn authorize<'a>(
        &self,
        attempt: Attempt<'_>,
        arguments: impl FnOnce() -> Arguments<'a>,
        profile: &Profile,
    ) -> Result<(), Problem> {
        self.check_claims(attempt, profile)?;
        self.check_subject(attempt)?;
        let Some(rego) = &self.rego else { return Ok(()) };
        let program = rego.program();
        let arguments = program.reads_arguments.then(arguments);
        Box::pin(self.decide(rego, program, attempt, arguments)).await
    }

    /// Whether a call might be allowed whose arguments are not yet known.
    pub async fn may_allow(&self, attempt: Attempt<'_>, profile: &Profile) -> bool {
        if self.check_claims(attempt, profile).and(self.check_subject(attempt)).is_err() {
            return false;
        }
        let Some(rego) = &self.rego else { return true };
        let program = rego.program();
        program.reads_arguments || self.decide(rego, program, attempt, None).await.is_ok()
    }

    async fn decide(
        &self,
        rego: &Rego,
        program: Arc<Program>,
        attempt: Attempt<'_>,
        arguments: Option<Arguments<'_>>,
    ) -> Result<(), Problem> {
        let size = arguments.as_ref().and_then(|it| it.text.as_ref()).map_or(0, |text| text.len());
        let _room = rego.room_for(size).await;
        let strict = attempt.strict_path();
        for path in [attempt.path.as_str()].into_iter().chain(strict.as_deref()) {
            let mut input = self.input(attempt, path);
            if let Some(arguments) = &arguments
                && let Some(parsed) = arguments.read().await?
            {
                input["arguments"] = parsed;
            }
            rego.decide(program.clone(), input).await.map_err(|denial| {
                let (own, caller) = (&self.own, attempt.caller.name);
                forbid(format!(
                    "{caller} may not call {}: {denial}: see policy.rego of {own}",
                    self.target(attempt)
                ))
            })?;
        }
        Ok(())
    }

    /// A capability's `on_behalf_of`.
    fn check_subject(&self, attempt: Attempt<'_>) -> Result<(), Problem> {
        let Some(required) = attempt.capability.and_then(|it| it.on_behalf_of.as_ref()) else {
            return Ok(());
        };
        let fault = match attempt.delegation.map(|it| (it, it.subject())) {
            None => "this call has no subject: call through a gateway, and have each agent copy Agent-Reach-Delegation".to_owned(),
            Some((delegation, None)) => format!(
                "the subject's claims do not count: add \"{}\" to policy.gateways of {}",
                delegation.chain[0], self.own
            ),
            Some((delegation, Some(_))) if required.is_empty() && !delegation.is_for_user() => {
                "the subject is an agent: call through a gateway, with a token".to_owned()
            }
            Some((_, Some(subject))) => {
                let missing = required.iter().filter(|required| !claims::holds(subject, required));
                match Vec::from_iter(missing.map(String::as_str)).join(", ") {
                    missing if missing.is_empty() => return Ok(()),
                    missing => format!("the subject lacks {missing}: get a token with that"),
                }
            }
        };
        Err(forbid(format!("{} has on_behalf_of, and {fault}", self.target(attempt))))
    }

    /// The part of [`Self::authorize`] that needs no more than the capability.
    pub fn check_claims(&self, attempt: Attempt<'_>, profile: &Profile) -> Result<(), Problem> {
        let Attempt { caller, capability, .. } = attempt;
        let holds = |required: &str| match caller.claims {
            _ if caller.grants.iter().any(|granted| granted == required) => true,
            Some(token) => claims::holds(token, required),
            None => self.roles_of(caller.name).any(|role| role == required),
        };
        let own = capability.iter().flat_map(|capability| &capability.required_claims);
        let required = profile.auth.required_claims.iter().chain(own).map(String::as_str);
        let missing: Vec<&str> = required.filter(|required| !holds(required)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let is_grantable = |claim: &&str| profile.auth.grantable.iter().any(|one| one == claim);
        let are_grantable = missing.iter().all(is_grantable);
        let (target, missing) = (self.target(attempt), missing.join(", "));
        Err(forbid(match caller.claims {
            _ if are_grantable => format!(
                "{target} requires {missing}, which this caller lacks: call in a session in which {} has granted it, while that lasts",
                self.own
            ),
            Some(_) => format!(
                "{target} has required_claims that the token lacks: {missing}: get a token with them"
            ),
            None => format!(
                "{target} requires {missing}, which {} lacks: grant it in policy.roles of {}",
                caller.name, self.own
            ),
        }))
    }

    fn roles_of(&self, name: &AgentName) -> impl Iterator<Item = &str> {
        let held = self.roles.iter().filter(|(_, holders)| holders.iter().any(|p| p.matches(name)));
        held.map(|(role, _)| role.as_str())
    }

    /// Rego's `input`. A call outside any capability counts as a write unless HTTP says it is safe.
    fn input(&self, attempt: Attempt<'_>, path: &str) -> Value {
        let Attempt { caller, capability, intent, method, .. } = attempt;
        let roles: Vec<&str> =
            self.roles_of(caller.name).filter(|_| caller.claims.is_none()).collect();
        let reads = method.is_safe() && !intent.is_some_and(Intent::has_side_effect);
        let mut input = json!({
            "caller": {
                "id": caller.name.id(),
                "namespace": caller.name.namespace(),
                "roles": roles,
                "grants": caller.grants,
                "claims": caller.claims.cloned().unwrap_or_default(),
            },
            "capability": match capability {
                Some(capability) => json!({"name": capability.name, "effect": capability.effect}),
                None => json!({"name": null, "effect": if reads { "read" } else { "write" }}),
            },
            "intent": intent,
            "method": method.as_str().to_ascii_uppercase(),
            "path": path,
            "depth": attempt.depth,
            "chain": attempt.delegation.map_or(&[][..], |delegation| &delegation.chain),
        });
        // Left undefined and not null, which Rego would take for true.
        if let Some(subject) = attempt.delegation.and_then(Delegation::subject) {
            input["subject"] = subject.clone().into();
        }
        input
    }

    fn target(&self, attempt: Attempt<'_>) -> String {
        match attempt.capability {
            Some(capability) => format!("capability {} of {}", capability.name, self.own),
            None => self.own.to_string(),
        }
    }
}

fn forbid(detail: String) -> Problem {
    Problem::refusal(Code::Forbidden, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_caller_has_its_roles_or_a_tokens_claims_but_never_both() {
        let settings = serde_json::from_value(json!({"roles": {"admin": ["demo/gateway"]}}));
        let access = Access::new(&"demo/a".parse().unwrap(), &settings.unwrap()).unwrap();
        let profile = json!({"auth": {"required_claims": ["admin"]}});
        let profile: Profile = serde_json::from_value(profile).unwrap();
        let (name, path) = ("demo/gateway".parse().unwrap(), RoutePath::parse("/").unwrap());
        for (token, allowed) in
            [(None, true), (Some(json!({})), false), (Some(json!({"roles": ["admin"]})), true)]
        {
            let claims = token.as_ref().and_then(Value::as_object);
            let caller = Caller { name: &name, claims, grants: &[] };
            let attempt = Attempt {
                caller,
                delegation: None,
                depth: 1,
                capability: None,
                intent: None,
                method: &Method::GET,
                path: &path,
                spelled: "/",
            };
            assert_eq!(access.may_allow(attempt, &profile).await, allowed, "{token:?}");
            assert_eq!(access.input(attempt, "/")["caller"]["roles"] == json!([]), token.is_some());
        }
    }
}
