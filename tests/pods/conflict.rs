//! A pod that several Services select.

use moorline_tests::*;
use serde_json::json;

use crate::Stage;

const INIT: &str = "consul-connect-inject-init";
const PHRASE: &str = "multiple Consul services registered for this pod";

#[test]
#[ignore = "needs the lab: make test"]
fn a_stateful_set_with_two_services_waits_for_the_printed_command() {
    let books = Stage::new("books");
    assert_has(&books.apply_example("two-services.yaml"), &["Warning: [multiple-services]"]);
    let names_both = [PHRASE, "ledger        ClusterIP", "ledger-peers  headless", "label service ledger-peers"];
    let message = books.await_termination_message("ledger-0");
    assert_has(&message, &["kubectl -n books delete pod ledger-0"]);
    assert_has(&books.cluster.shell("kubectl -n books get pod ledger-0"), &["Init:"]);
    let described = books.cluster.shell("kubectl -n books describe pod ledger-0");
    assert_has(&described, &names_both);
    let log = until("the log has the error", || Some(books.log("ledger-0", INIT)).filter(|log| log.contains(PHRASE)));
    assert_has(&log, &names_both);
    assert_has(&books.await_event("MultipleServices"), &["label service ledger-peers"]);

    books.cluster.shell(printed_fix(&log));
    books.await_ready("ledger", 1);
    assert_eq!(books.consul.health("ledger"), ["passing"; 2]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_conflict_fires_fifty_times_of_fifty_in_any_order() {
    const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    let stage = Stage::alone("fifty");
    for batch in 0..5 {
        let apps: Vec<App> = (0..10).map(|index| App::new(&format!("race{batch}{index}"))).collect();
        let mut objects = Vec::new();
        for (index, app) in apps.iter().enumerate() {
            let of_this_app = [app.stateful_set(1), app.service(), app.headless_service()];
            for position in ORDERS[(batch + index) % ORDERS.len()] {
                objects.push(of_this_app[position].clone());
            }
        }
        stage.apply(&objects);
        for App { name, .. } in &apps {
            let pod = format!("{name}-0");
            let has_decided = |log: &String| log.contains(PHRASE) || log.contains("completed");
            let log = until("connect-init decides", || Some(stage.log(&pod, INIT)).filter(has_decided));
            assert_has(&log, &[PHRASE, &format!("{name}-peers  headless")]);
            assert!(stage.consul.health(name).is_empty() && stage.consul.health(&format!("{name}-peers")).is_empty());
        }
        stage.cluster.send("DELETE", "/apis/apps/v1/namespaces/fifty/statefulsets", &json!({})).unwrap();
    }
    soon("the pods are gone", || items(&stage.get("pods")["items"]).is_empty());
}
