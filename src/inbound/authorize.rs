//! Decides whether a verified caller may make its call, and whether it may do so now.

use super::{Inbound, InboundCall};
use crate::{
    policy::Arguments,
    protocol::{Problem, headers, stateful::is_lookup, vouched::Vouched},
};

impl Inbound {
    /// `policy.allow` and `policy.gateways`. They come before the call is classified, so that a
    /// stranger learns nothing of the agent's paths.
    pub(super) async fn allow(&self, call: &mut InboundCall) -> Result<(), Problem> {
        let access = self.access.get();
        // An agent's own side may always look at its calls.
        if !(call.caller == self.name && is_lookup(&call.path)) {
            access.admit(&call.caller)?;
            self.restrictions.admit(&call.caller)?;
        }
        let vouched = call.headers.get(headers::CLAIMS);
        access.check_vouching(&call.caller, vouched.is_some())?;
        call.claims = vouched.map(Vouched::read).transpose()?;
        if call.claims.is_some() || call.token.is_some() {
            Box::pin(self.accept_delegation(call, &access)).await?;
        }
        Ok(())
    }

    /// Intents, required claims and Rego, for every way in which the agent might read the call.
    pub(super) async fn authorize(&self, call: &InboundCall) -> Result<(), Problem> {
        call.capabilities().try_for_each(|capability| capability.check_intent(call.intent))?;
        let (access, profile) = (self.access.get(), &call.active.profile);
        let capability = call.operation.for_policy(profile);
        let mut attempt = call.attempt_at(capability.as_deref());
        let arguments = || Arguments {
            text: call.payload.bytes().map(|body| call.operation.arguments_in(body)),
            is_part: call.operation.arguments.is_some(),
            fields: &call.headers,
            reader: &self.json,
        };
        let excuse = |refusal| call.grants.excuse(refusal);
        access.authorize(attempt, arguments, profile).await.map_err(excuse)?;
        for other in &call.operation.other_readings {
            attempt.capability = profile.listed().get(*other);
            Box::pin(access.authorize(attempt, arguments, profile)).await.map_err(excuse)?;
        }
        Ok(())
    }

    /// Why newer policy files are not in use.
    pub fn policy_problems(&self) -> impl Iterator<Item = String> {
        self.access.problem().into_iter().chain(self.access.get().problem())
    }

    /// It comes after authorization, so that a refused caller cannot use up the others' share.
    pub(super) fn limit(&self, call: &InboundCall) -> Result<(), Problem> {
        self.check_stops(call)?;
        self.chains.limits.admit(&call.position)?;
        self.restrictions.limit(&call.caller)?;
        self.rates.admit(call.active.profile.rate_limit, call.context, || call.direct_caller())
    }
}
