//! Delegations while certificates and roots are replaced.

use super::*;
use crate::certificates::{fingerprints, shows};

#[tokio::test]
async fn a_delegation_outlasts_the_certificates_and_the_root_that_it_began_under() {
    let line = Line::start(json!({})).await;
    let all = [
        (&line.caller, "caller"),
        (&line.middle.sidecar, "middle"),
        (&line.worker.sidecar, "worker"),
    ];
    let (old, new) = (&line.mesh.ca, &Ca::generate());
    let mut begun = vec![line.middle.serve(delegating(line.first("/x"))).await];
    for (issuer, roots) in
        [(old, &[old][..]), (old, &[old, new]), (new, &[old, new]), (new, &[new])]
    {
        let roots = Vec::from_iter(roots.iter().map(|ca| ca.root.as_str()));
        for (sidecar, id) in all {
            let leaf = Leaf { roots: roots.concat(), ..issuer.leaf(&format!("demo/{id}")) };
            leaf.write(&sidecar.path(""));
            shows(sidecar, "roots", &fingerprints(&roots)).await;
            shows(sidecar, "certificate", &fingerprints(&[&leaf.cert])).await;
        }
        begun.push(line.middle.serve(delegating(line.first("/x"))).await);
        for parent in &begun {
            let child = line.worker.serve(copying(line.onward("/x"), HANDLE, parent)).await;
            assert_eq!(child.subject(), json!({"agent": "demo/caller"}));
        }
    }
}
