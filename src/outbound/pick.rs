//! Chooses the instance with the least outstanding work for its weight, among the healthiest.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Affinity, Outbound, OutboundCall, Upstream};
use crate::{
    protocol::{Code, Problem, State},
    registry::{self, Members},
};

pub type Instance = Arc<registry::Instance<Upstream>>;

/// Up to this many instances are all compared. Of more, a sample of this size is, so that the cost
/// of a call does not grow with the agent.
const SAMPLE: usize = 10;

/// From best to worst. Each serves only when nothing better exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Ready,
    Degraded,
    /// Its record vanished, but etcd may be the one at fault.
    LastResort,
    Ejected,
    /// It still takes stragglers for a few seconds.
    Draining,
    /// It has already failed this call.
    Tried,
}

impl Outbound {
    pub(super) fn pick<'m>(
        &self,
        members: &'m Members<Upstream>,
        call: &OutboundCall,
        tried: &[String],
    ) -> Result<&'m Instance, Problem> {
        let store = call.bound_to.as_ref();
        let choice = Choice { affinity: &call.to.affinity, tried, store, now: Instant::now() };
        let lasting = self.open.lasting(choice.now);
        choice.among(&members.instances, self.offset, lasting).ok_or_else(|| {
            let detail = format!(
                "no instance of {} that can take this call is healthy: see `reach agents`",
                call.to.agent
            );
            Problem::refusal(Code::Unavailable, detail)
        })
    }
}

struct Choice<'c> {
    affinity: &'c Affinity,
    tried: &'c [String],
    /// Only instances with this store may be chosen.
    store: Option<&'c String>,
    now: Instant,
}

impl Choice<'_> {
    /// A large agent is sampled within a share of its instances that begins at `offset` and grows
    /// with the `lasting` calls, so a caller keeps links in proportion to its work, not to the
    /// agent. Quick calls stay on few links, where many of them leave in one write.
    fn among<'m>(
        &self,
        all: &'m [Instance],
        offset: usize,
        lasting: usize,
    ) -> Option<&'m Instance> {
        let named = |id: &String| {
            all.binary_search_by(|instance| instance.record.instance_id.cmp(id))
                .ok()
                .map(|index| &all[index])
        };
        if let Affinity::Only(ids) = self.affinity {
            return Some(self.best(ids.iter().filter_map(named))?.1);
        }
        if let Affinity::Owner(id) = self.affinity
            && let Some((standing, owner)) = self.best(named(id).into_iter())
            && standing != Standing::Tried
        {
            return Some(owner);
        }
        let share = lasting.max(SAMPLE).min(all.len());
        let sample =
            (0..SAMPLE).map(|_| &all[(offset % all.len() + fastrand::usize(..share)) % all.len()]);
        let sampled = (all.len() > SAMPLE).then(|| self.best(sample)).flatten();
        let sampled = sampled.filter(|(standing, _)| *standing == Standing::Ready);
        let (standing, best) = sampled.or_else(|| self.best(all.iter()))?;
        let preferred = match self.affinity {
            Affinity::Prefer(id) => {
                named(id).filter(|instance| self.standing(instance) == Some(standing))
            }
            _ => None,
        };
        preferred.or(Some(best))
    }

    fn best<'m>(
        &self,
        instances: impl Iterator<Item = &'m Instance>,
    ) -> Option<(Standing, &'m Instance)> {
        let ranked = instances.filter_map(|instance| {
            let work = u64::from(instance.local.work(self.now)) + 1;
            let cost = (work << 20) / u64::from(instance.record.weight.max(1));
            // Equals are drawn by lot, so that idle instances share the calls.
            Some(((self.standing(instance)?, cost, fastrand::u32(..)), instance))
        });
        ranked.min_by_key(|(rank, _)| *rank).map(|((standing, ..), instance)| (standing, instance))
    }

    fn standing(&self, instance: &Instance) -> Option<Standing> {
        Some(match instance.record.state {
            State::Unhealthy => return None,
            _ if self.store.is_some() && self.store != instance.record.store_id.as_ref() => {
                return None;
            }
            _ if self.tried.contains(&instance.record.instance_id) => Standing::Tried,
            State::Draining => Standing::Draining,
            _ if instance.local.is_ejected(self.now) => Standing::Ejected,
            _ if instance.last_resort => Standing::LastResort,
            State::Degraded => Standing::Degraded,
            State::Ready => Standing::Ready,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, time::Duration};

    use proptest::prelude::*;

    use super::*;
    use crate::registry::Record;

    fn instances(states: impl IntoIterator<Item = (State, u32)>) -> Vec<Instance> {
        let instance = |(n, (state, weight))| {
            let record = Record {
                state,
                weight,
                ..Record::new(&"demo/a".parse().unwrap(), format!("i{n:04}"))
            };
            Arc::new(registry::Instance { record, last_resort: false, local: Arc::default() })
        };
        states.into_iter().enumerate().map(instance).collect()
    }

    fn pick(all: &[Instance], affinity: Affinity) -> Option<&Instance> {
        Choice { affinity: &affinity, tried: &[], store: None, now: Instant::now() }.among(
            all,
            usize::MAX,
            1,
        )
    }

    #[test]
    fn work_is_shared_by_weight() {
        let all = instances([(State::Degraded, 30), (State::Degraded, 10)]);
        let _open: Vec<_> =
            (0..40).map(|_| pick(&all, Affinity::Any).unwrap().local.begin()).collect();
        assert_eq!([0, 1].map(|n| all[n].local.work(Instant::now())), [30, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_instance_that_fails_fast_is_ejected_for_a_while() {
        let all = instances([(State::Ready, 100); 2]);
        let _busy = all[1].local.begin();
        (0..3).for_each(|_| all[0].local.failed());
        assert_eq!(
            pick(&all, Affinity::Prefer("i0000".into())).unwrap().record.instance_id,
            "i0001"
        );
        assert_eq!(
            pick(&all, Affinity::Only(vec!["i0000".into()])).unwrap().record.instance_id,
            "i0000"
        );
        tokio::time::advance(Duration::from_secs(6)).await;
        assert_eq!(pick(&all, Affinity::Any).unwrap().record.instance_id, "i0000");
    }

    #[test]
    fn a_quiet_caller_of_a_large_agent_keeps_to_a_few_instances() {
        let all = instances([(State::Ready, 100); 1000]);
        let used: HashSet<_> =
            (0..2000).map(|_| &pick(&all, Affinity::Any).unwrap().record.instance_id).collect();
        assert_eq!(used.len(), SAMPLE);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_pick_is_in_the_best_state_that_can_serve(states in prop::collection::vec(0..4usize, 0..40)) {
            let all = instances(states.iter().map(|n| (State::ALL[*n], 100)));
            let best = all.iter().map(|one| one.record.state).filter(|state| *state != State::Unhealthy).min();
            prop_assert_eq!(pick(&all, Affinity::Any).map(|one| one.record.state), best);
        }
    }
}
