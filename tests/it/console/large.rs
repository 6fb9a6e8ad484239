//! A mesh of 200 agents. Its records are written straight into etcd and Redis, which also holds
//! the console to the stored formats.

use super::*;

const TEAMS: [&str; 10] = [
    "billing", "buying", "claims", "fraud", "legal", "people", "risk", "sales", "search", "support",
];
const JOBS: [&str; 20] = [
    "chat",
    "intake",
    "planner",
    "router",
    "triage",
    "analyst",
    "critic",
    "drafter",
    "extractor",
    "matcher",
    "ranker",
    "reviewer",
    "scorer",
    "archive",
    "catalogue",
    "index",
    "ledger",
    "mailer",
    "memory",
    "vault",
];
/// Where each layer of a team begins in `JOBS`, and where the last ends.
const LAYERS: [usize; 5] = [0, 2, 5, 13, 20];

const DOWN: &str = "billing/ledger";

/// Each agent calls three of the next layer, one in five of them in another team.
fn callees(team: usize, job: usize, random: &mut fastrand::Rng) -> Vec<String> {
    let Some(next) = LAYERS.windows(2).find(|layer| layer[0] > job) else { return Vec::new() };
    let mut pick = |n| {
        let team = if random.u8(..5) == 0 { random.usize(..TEAMS.len()) } else { team };
        format!("{}/{}", TEAMS[team], JOBS[next[0] + (job * 3 + n) % (next[1] - next[0])])
    };
    vec![pick(0), pick(1), pick(2)]
}

#[tokio::test]
async fn among_200_agents_the_one_at_fault_comes_first() {
    let (etcd, redis) = tokio::join!(Etcd::start(), Redis::start());
    let (mut registry, mut store) = (etcd.client().await, redis::pipe());
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let mut random = fastrand::Rng::with_seed(1);
    let mut agents = Vec::new();
    for (team, job) in (0..TEAMS.len()).flat_map(|team| (0..JOBS.len()).map(move |job| (team, job)))
    {
        agents.push((
            format!("{}/{}", TEAMS[team], JOBS[job]),
            job,
            callees(team, job, &mut random),
        ));
    }
    // A cycle, and an agent that calls itself.
    agents[19].2 = vec!["billing/planner".to_owned(), "billing/vault".to_owned()];
    let relays = |to: &str| {
        agents.iter().any(|(name, _, callees)| name == to && callees.iter().any(|to| to == DOWN))
    };

    for (name, job, callees) in &agents {
        // The first layer only calls, so it has to be found in the store.
        for replica in (0..2).filter(|_| *job >= LAYERS[1]) {
            let (state, reason) =
                if name == DOWN { ("unhealthy", "GET /health answers 503") } else { ("ready", "") };
            let record =
                json!({"format": 1, "reach_addr": "127.0.0.1:1", "state": state, "reason": reason});
            let key = format!(
                "/agent-reach/registry/{name}/{}-{replica}{}",
                JOBS[*job],
                if name == DOWN { MARKUP } else { "" }
            );
            registry.put(key, record.to_string(), None).await.unwrap();
        }
        for until_ms in (0..6).map(|ago| now_ms - ago * 10_000) {
            let edge = |to: &String| {
                let calls = random.u64(20..200);
                let cause = |status, code: Option<&str>, calls| json!([{"status": status, "code": code, "failed": true, "calls": calls, "path": "/"}]);
                let (failed, causes) = match to {
                    _ if to == DOWN => (calls, cause(503, Some("unavailable"), calls)),
                    _ if relays(to) => (calls / 3, cause(500, None, calls / 3)),
                    _ => (0, json!([])),
                };
                let latencies = [(random.u8(56..72), calls)];
                (
                    to.clone(),
                    json!({"calls": calls, "failed": failed, "latencies": latencies, "causes": causes}),
                )
            };
            let edges: serde_json::Map<_, _> = callees.iter().map(edge).collect();
            let report = |format| {
                json!({
                    "format": format, "instance": "0", "since_ms": until_ms - 10_000, "until_ms": until_ms,
                    "traffic": {"edges": edges}, "added_later": true,
                })
            };
            let key = format!("agent-reach:{{{name}}}:edges:{}", until_ms / 10_000);
            store.rpush(key, (report(1).to_string(), report(2).to_string(), "damaged")).ignore();
        }
    }
    // Enough other keys that the search for callers takes several steps.
    store.mset(&(0..10_000).map(|n| (n, n)).collect::<Vec<_>>()).ignore();
    store.exec_async(&mut redis.connection().await).await.unwrap();

    let console = Console::of(&etcd, &redis).await;
    let edges: usize = agents.iter().map(|(_, _, callees)| callees.len()).sum();
    let whole = |mesh: &Value| mesh["edges"].as_array().unwrap().len() == edges;
    let mesh = console.mesh_when("every edge is known", whole).await;
    assert_eq!(mesh["agents"].as_array().unwrap().len(), 200);
    console.browse("console.large", DOWN).await;
}
