//! Whose entry it is, and what removes it.

use super::*;

#[test]
#[ignore = "needs the lab: make test"]
fn an_entry_is_written_only_by_its_one_owner() {
    let consul = Consul::start();
    consul.configure("service-defaults", "legacy", json!({"Protocol": "grpc"}));
    edit_intention(&consul, "web", "legacy", "deny");
    let served = Served::start("owners", &consul, json!({"consul": {"serviceNamespaces": {"payments": ["billing"]}}}));
    let [shop, billing, operator] = ["shop", "billing", "moorline"].map(|name| served.namespace(name));

    let before = snapshot(&consul);
    shop.apply(&[http("legacy"), intentions("legacy", &[("web", "allow")])]);
    for name in ["servicedefaults/legacy", "serviceintentions/legacy"] {
        assert_has(&shop.await_reason(name, "ExternallyManagedConfigError"), &["[entry-not-ours]", "migrate-entry"]);
        run(&mut shop.kubectl(&["annotate", name, "consul.hashicorp.com/migrate-entry=true"]));
        shop.await_reason(name, "MigrationFailedError");
    }
    assert_has(&shop.await_event("EntryNotOurs"), &["left alone"]);
    assert_eq!(snapshot(&consul), before);

    shop.apply(&[resource("ServiceDefaults", "legacy", json!({"protocol": "grpc"}))]);
    shop.await_reason("servicedefaults/legacy", "Synced");
    shop.apply(&[http("legacy")]);
    soon("the migrated entry follows its resource", || entry(&consul, "service-defaults/legacy")["Protocol"] == "http");
    shop.delete("serviceintentions/legacy");

    // The second resource for an entry waits, and then takes it over without a gap.
    let created = entry(&consul, "service-defaults/legacy")["CreateIndex"].take();
    billing.apply(&[resource("ServiceDefaults", "legacy", json!({"protocol": "http2"}))]);
    assert_has(&billing.await_reason("servicedefaults/legacy", "DuplicateEntry"), &["ServiceDefaults shop/legacy"]);
    shop.delete("servicedefaults/legacy");
    billing.await_reason("servicedefaults/legacy", "Synced");
    let taken_over = entry(&consul, "service-defaults/legacy");
    assert_eq!((&taken_over["Protocol"], &taken_over["CreateIndex"]), (&json!("http2"), &created));

    // A deleted resource's entry does not stay for a second one that cannot be applied.
    let route = |subset: &str| json!({"routes": [{"destination": {"serviceSubset": subset}}]});
    billing.apply(&[resource("ServiceRouter", "legacy", route(""))]);
    billing.await_reason("servicerouters/legacy", "Synced");
    shop.apply(&[resource("ServiceRouter", "legacy", route("undefined"))]);
    shop.await_reason("servicerouters/legacy", "DuplicateEntry");
    billing.delete("servicerouters/legacy");
    shop.await_reason("servicerouters/legacy", "WaitingForAnotherEntry");
    assert_eq!(entry(&consul, "service-router/legacy"), Value::Null);
    // Nor does that one take along what someone else has written meanwhile.
    consul.configure("service-router", "legacy", json!({}));
    shop.delete("servicerouters/legacy");

    let everyone = resource("ServiceIntentions", "all", intentions("*", &[("thief", "allow")])["spec"].take());
    let mut shouted = intentions("PAYMENTS", &[("thief", "allow")]);
    shouted["metadata"]["name"] = "payments".into();
    let global = resource("ProxyDefaults", "global", json!({"config": {"protocol": "tcp"}}));
    shop.apply(&[shouted, everyone, http("payments"), global.clone()]);
    for name in
        ["serviceintentions/payments", "serviceintentions/all", "servicedefaults/payments", "proxydefaults/global"]
    {
        shop.await_reason(name, "NameNotAllowed");
    }
    billing.apply(&[intentions("payments", &[("web", "allow")])]);
    operator.apply(&[global]);
    billing.await_reason("serviceintentions/payments", "Synced");
    operator.await_reason("proxydefaults/global", "Synced");
    assert_eq!(all_intentions(&consul), ["web legacy deny", "web payments allow"]);
    // A tenant's resource does not keep an entry alive either.
    billing.delete("serviceintentions/payments");
    soon("only the stranger's intention is left", || all_intentions(&consul) == ["web legacy deny"]);
    assert!(entry(&consul, "service-router/legacy").is_object());
}

#[test]
#[ignore = "needs the lab: make test"]
fn only_the_deletion_of_its_resource_removes_an_entry() {
    let consul = Consul::start();
    let mut served = Served::start("removal", &consul, json!({}));
    let shop = served.namespace("shop");
    let stop = |served: &mut Served| {
        served.rig.server().process.signal("TERM");
        served.rig.server.take().unwrap().process.await_exit();
    };
    let apply_and_wait = |names: &[&str]| {
        for name in names {
            soon("the definitions are there", || {
                shop.resource("servicedefaults").is_object() && shop.resource("serviceintentions").is_object()
            });
            shop.apply(&[http(name), intentions(name, &[("*", "deny")])]);
            shop.await_reason(&format!("servicedefaults/{name}"), "Synced");
            shop.await_reason(&format!("serviceintentions/{name}"), "Synced");
        }
    };
    let definitions = "crd servicedefaults.consul.hashicorp.com serviceintentions.consul.hashicorp.com";
    apply_and_wait(&["api", "db"]);

    stop(&mut served);
    shop.delete("servicedefaults/db serviceintentions/db");
    served.rig.start();
    soon("the deletion is made up for", || snapshot(&consul).len() == 2);

    // Each time, a later resource shows that the controller has seen the new definitions.
    shop.delete(definitions);
    apply_and_wait(&["second"]);
    assert_eq!(snapshot(&consul).len(), 4);
    stop(&mut served);
    shop.delete(definitions);
    served.rig.start();
    apply_and_wait(&["third"]);
    let kept = snapshot(&consul);
    assert_eq!(kept.len(), 6);

    apply_and_wait(&["api"]);
    stop(&mut served);
    run(&mut served.rig.moorline(&["purge", "--yes", "--cluster-id=moorline", "--values", &served.rig.values_file()]));
    shop.delete("namespace shop");
    assert_eq!(snapshot(&consul), kept);
}
