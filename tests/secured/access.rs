//! ACLs: who may be which service, whom it may call, and what becomes of its token.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Site, account, app, site};

/// No token and no key is in the app's files, in a pod's manifest or in a log.
fn assert_no_secret_shows(site: &Site, shop: &Namespace) {
    assert_eq!(shop.exec("web", "ls /consul /var/run/secrets"), None);

    let commands = [
        "kubectl get pods -A -o json",
        "kubectl -n moorline logs -l app.kubernetes.io/name=moorline --tail=-1",
        "kubectl -n shop logs api --all-containers",
    ];
    let shown = site.cluster.shell(&commands.join("; "));
    assert!(!shown.contains("PRIVATE KEY"));
    // Every JWT starts with this.
    assert!(!shown.contains("eyJhbGci"));

    let consul = site.servers.admin();
    for listed in items(&consul.get("acl/tokens")) {
        let Some(token) = unless_gone(&consul, "GET", listed) else { continue };
        let secret = text(&token["SecretID"]);
        assert!(secret == "anonymous" || !shown.contains(secret));
    }
}

/// The pods of the test before are still stopping, so a token that was just listed may be gone.
fn unless_gone(consul: &Consul, method: &str, listed: &Value) -> Option<Value> {
    let outcome = consul.send(method, &format!("acl/token/{}", text(&listed["AccessorID"])), &Value::Null);
    if let Err(error) = &outcome {
        let is_still_listed =
            || items(&consul.get("acl/tokens")).iter().any(|one| one["AccessorID"] == listed["AccessorID"]);
        soon(&format!("the token is gone, as {error}"), || !is_still_listed());
    }
    outcome.ok()
}

fn assert_logs_json(namespace: &Namespace, pod: &str) {
    for line in namespace.log(pod, "moorline-sidecar").lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok(), "{line}");
    }
}

/// Either the account's login is refused, or its token gets no certificate with the identity of the stream's server.
fn assert_cannot_be_the_discovery_server(site: &Site, namespace: &Namespace, account: &str) {
    let bearer = run(&mut namespace.kubectl(&["create", "token", account]));
    let anonymous = Consul::at(&site.servers.admin().url, "");
    let outcome = anonymous.send("POST", "acl/login", &json!({"AuthMethod": "moorline", "BearerToken": bearer.trim()}));
    let Ok(login) = outcome else { return assert_eq!(account, "usurper", "{outcome:?}") };

    let tenant = Consul::at(&anonymous.url, text(&login["SecretID"]));
    let refusal = tenant.send("GET", "agent/connect/ca/leaf/moorline:discovery", &Value::Null).unwrap_err();
    assert_has(&refusal.to_string(), &["Permission denied"]);
    tenant.send("POST", "acl/logout", &Value::Null).unwrap();
}

/// All of a sidecar's watches share one HTTP/2 connection.
fn assert_one_connection_to_consul(namespace: &Namespace, pod: &str) {
    let sockets = namespace.exec(pod, "netstat -tn").unwrap();
    let to_consul = sockets.lines().filter(|line| line.contains(":18501") && line.contains("ESTABLISHED"));
    assert_eq!(to_consul.count(), 1, "{sockets}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn pods_log_in_obey_intentions_survive_the_loss_of_their_tokens_and_leave_none_behind() {
    let site = site();
    let shop = site.namespace("shop");
    let consul = site.servers.admin();
    let api = app("api");
    let web = app("web").annotated("connect-service-upstreams", "api:9000");
    shop.apply(&[account("api"), account("web"), api.service(), web.service(), api.pod("api"), web.pod("web")]);
    shop.await_ready("api", 1);
    shop.await_ready("web", 1);
    let call = || shop.fetch("web", "http://127.0.0.1:9000");
    soon("api denies web", || {
        call().is_none() && shop.log("api", "moorline-sidecar").contains("no intention allows it")
    });
    let intention = consul.create_intention("web", "api", "allow");
    until("api answers", call);
    let has_its_own_key = shop.log("api", "moorline-sidecar").contains("signed this sidecar's own key");
    assert_eq!(has_its_own_key, consul_is_at_least(1, 13));

    // connect-init has logged out, and each sidecar holds one token.
    assert_eq!(site.token_holders("shop").len(), 2);
    assert_no_secret_shows(&site, &shop);
    assert_logs_json(&shop, "api");
    assert_one_connection_to_consul(&shop, "web");

    let tokens = consul.get("acl/tokens");

    for token in items(&tokens).iter().filter(|token| text(&token["Description"]).contains("via login")) {
        unless_gone(&consul, "DELETE", token);
    }
    consul.delete(&intention);
    soon("api logs in again, and learns that web is no longer allowed", || call().is_none());
    shop.send("DELETE", "pods", &json!({})).unwrap();
    soon("the controller logs in again, and no entry or token is left", || {
        consul.health("api").is_empty() && site.token_holders("shop").is_empty()
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_can_only_be_the_service_that_its_account_is_named_after() {
    let site = site();
    let books = site.namespace("books");
    let fits = app("ledger");
    let misfit = app("journal").with_spec("serviceAccountName", "clerk".into());
    books.apply(&["ledger", "clerk", "payments"].map(account));
    for app in [fits, misfit] {
        books.apply(&[app.service(), app.headless_service(), app.stateful_set(1)]);
    }
    books.apply(&[
        App::new("nameless").service(),
        App::new("nameless").pod("nameless"),
        app("payments").service(),
        app("payments").pod("payments"),
    ]);

    let mut sly = account("sly");
    sly["metadata"]["annotations"] = json!({key("service-name"): "Payments"});
    books.apply(&[sly, app("sly").service(), app("sly").pod("sly")]);

    let mut usurper = account("usurper");
    usurper["metadata"]["annotations"] = json!({key("service-name"): "moorline:discovery"});
    books.apply(&[usurper]);
    assert_cannot_be_the_discovery_server(&site, &books, "usurper");
    assert_cannot_be_the_discovery_server(&site, &books, "ledger");

    books.await_ready("ledger", 1);
    assert_has(&books.await_termination_message("sly"), &["error[login-refused]"]);
    assert_has(
        &books.await_termination_message("journal-0"),
        &["error[account-mismatch]", r#""clerk" doesn't match Consul service name "journal""#, "journal-peers"],
    );
    assert_has(
        &books.await_termination_message("nameless"),
        &["error[login-refused]", "books/default", "serviceAccountName"],
    );
    assert_has(&books.await_termination_message("payments"), &["error[login-refused]", "consul.serviceNamespaces"]);
    assert_has(&books.await_event("NameNotAllowed"), &["tied to [billing]"]);
    assert!(["journal", "nameless", "payments"].iter().all(|name| site.servers.admin().health(name).is_empty()));
    site.cluster.send("DELETE", "/api/v1/namespaces/books", &json!({})).unwrap();
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_replaced_under_its_name_and_address_leaves_nothing_stale() {
    let site = site();
    let rings = site.namespace("rings");
    let quorum = app("quorum");
    rings.apply(&[account("quorum"), quorum.service(), quorum.stateful_set(1)]);
    rings.await_ready("quorum", 1);
    let old = rings.get("pods/quorum-0");

    // With no controller, and no way to log out, the old pod leaves its entries and its token behind.
    site.cluster.shell(
        "kubectl -n moorline scale deployment moorline --replicas=0 && kubectl -n moorline wait pod -l \
     app.kubernetes.io/component=server --for=delete",
    );
    let address = text(&old["status"]["podIP"]);
    site.cluster.shell(&format!(
        "iptables -I INPUT -s {address} -p tcp --dport 18501 -j REJECT && kubectl -n rings \
     delete pod quorum-0 && iptables -D INPUT 1"
    ));
    assert_eq!(site.servers.admin().health("quorum").len(), 2);
    assert_eq!(site.token_holders("rings"), [text(&old["metadata"]["uid"])]);

    // The lab's address manager gives out the address after the last one that it reserved.
    let before = std::net::Ipv4Addr::from_bits(address.parse::<std::net::Ipv4Addr>().unwrap().to_bits() - 1);
    site.cluster.shell(
        "kubectl -n rings scale statefulset quorum --replicas=0 && kubectl -n moorline scale \
     deployment moorline --replicas=2 && kubectl -n moorline rollout status deployment moorline",
    );
    site.cluster.shell(&format!(
        "printf {before} >/proc/$(cat $LAB_DIR/init.pid)/root/var/lib/cni/networks/lab/last_reserved_ip.0"
    ));
    site.cluster.shell("kubectl -n rings scale statefulset quorum --replicas=1");
    rings.await_ready("quorum", 1);
    assert_eq!(rings.get("pods/quorum-0")["status"]["podIP"], address);

    // And once more while the controller watches, with the successor created before its predecessor has ended.
    for _ in 0..2 {
        let uid = rings.get("pods/quorum-0")["metadata"]["uid"].clone();
        soon("only the live pod has entries and a token", || {
            site.catalog_is_right(&rings, "quorum") && site.token_holders("rings") == [text(&uid)]
        });
        assert_eq!(rings.log("quorum-0", "moorline-sidecar").matches("logged in").count(), 1);
        rings.remove("pods/quorum-0");
        rings.await_ready("quorum", 1);
    }
    site.cluster.send("DELETE", "/api/v1/namespaces/rings", &json!({})).unwrap();
}

#[test]
#[ignore = "needs the lab: make test"]
fn etcd_forms_its_quorum_once_it_has_the_intention_that_check_names() {
    let site = site();
    let namespace = site.namespace("quorum");
    let objects = app("raft").etcd();
    namespace.apply(&[account("raft"), account("voter")]);
    namespace.apply(&objects);
    namespace.start(&[&app("voter").annotated("connect-service", "voter")]);
    soon("the peers are denied", || namespace.log("raft-0", "moorline-sidecar").contains("no intention allows it"));

    let checked = run(binary("moorline").args(["check", "--live", "-n", "quorum"]));
    assert_has(&checked, &["warning[peer-intention]", "consul intention create -allow raft raft"]);
    for caller in ["raft", "voter"] {
        site.servers.admin().create_intention(caller, "raft", "allow");
    }
    namespace.await_ready("raft", 3);
    namespace.assert_etcd_serves("voter", "raft");
    site.cluster.shell("kubectl delete namespace quorum --wait=false");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_wait_tells_a_service_that_is_hidden_from_one_that_is_not_ready() {
    let site = site();
    let namespace = site.namespace("waiting");
    let waits = |app: App| app.outside_the_mesh().annotated("moorline.dev/depends-on", "awaited>=2");
    let awaited = app("awaited").outside_the_mesh().annotated("katalog-sync.wish.com/service-names", "awaited");
    namespace.apply(&[account("awaited")]);
    // Only the first of the two that wait has an account that may log in.
    namespace.apply(&[
        awaited.pod("awaited"),
        waits(app("awaited")).pod("sighted"),
        waits(App::new("blind")).pod("blind"),
    ]);

    soon("one sees it", || namespace.log("sighted", "moorline-wait").contains("not ready: 1 of 1 instances passing"));
    soon("the other may not", || namespace.log("blind", "moorline-wait").contains("not allowed to see it"));
    site.cluster.shell("kubectl delete namespace waiting --wait=false");
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_annotation_cannot_borrow_the_controllers_token_to_register_another_name() {
    let site = site();
    let namespace = site.namespace("tenant");
    let honest = app("honest").outside_the_mesh().annotated("katalog-sync.wish.com/service-names", "honest, payments");
    namespace.apply(&[account("honest")]);

    assert_has(&namespace.apply(&[honest.pod("honest")]), &["Warning: [name-not-allowed]"]);
    assert_has(&namespace.await_event("NameNotAllowed"), &["payments"]);
    site.servers.admin().await_health("honest", &["passing"]);
    assert!(site.servers.admin().instances("payments").is_empty());
    site.cluster.shell("kubectl delete namespace tenant --wait=false");
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_setup_leaves_a_policy_of_its_name_that_it_did_not_make() {
    let site = site();
    let consul = site.servers.admin();
    let theirs = consul.put("acl/policy", &json!({"Name": "taken-controller", "Rules": "operator = \"read\""}));
    let reviewer = tempfile::tempdir().unwrap();
    for name in ["token", "ca.crt"] {
        std::fs::write(reviewer.path().join(name), "unused").unwrap();
    }
    let mut setup = binary("moorline");
    setup.args(["acl-setup", "--values=-", "--namespace=n", "--kubernetes-host=https://127.0.0.1:1", "--reviewer"]);
    setup.arg(reviewer.path()).env("CONSUL_HTTP_ADDR", &consul.url).env("CONSUL_HTTP_TOKEN", &consul.token);
    let Output { code, printed: refusal } = output(&mut setup, "consul: {acls: {authMethod: taken}}");
    assert!(code != 0 && refusal.contains(r#"the policy "taken-controller" is someone else's"#), "{refusal}");
    let path = format!("acl/policy/{}", text(&theirs["ID"]));
    assert_eq!(consul.get(&path), theirs);
    consul.delete(&path);
}
