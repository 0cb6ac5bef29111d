//! The commands of `docs/tasks`, word for word and in a reader's order, against a Consul with TLS and ACLs. The dashboard's
//! queries are run on the way, while the cluster has traffic.

mod dashboard;
mod reader;

use std::collections::BTreeSet;

use moorline_tests::*;
use reader::Reader;

#[test]
#[ignore = "needs the lab: make test-manual"]
fn every_task_works_as_it_is_written() {
    let mut reader = Reader::new(Cluster::lab());
    for page in ["install", "first-app", "debug-a-call", "canary", "statefulset", "ingress", "default-deny"] {
        reader.follow(page);
    }
    let worker_log = reader.run("kubectl -n shop logs deploy/reports -c reports");
    let since_first_answer = worker_log.split_once("hello from api").expect("the worker has had an answer").1;
    assert!(!since_first_answer.contains("wget"), "the move to default deny has failed a call:\n{worker_log}");

    dashboard::assert_every_query_has_data(&reader);
    reader.follow("upgrade");
    reader.follow("uninstall");

    let files = std::fs::read_dir(repository().join("docs/tasks")).expect("the folder");
    let pages: BTreeSet<String> =
        files.map(|file| file.unwrap().file_name().to_string_lossy().replace(".md", "")).collect();
    assert_eq!(reader.followed, pages);
}
