//! OpenShift's user ids, and Multus's annotation.

use moorline_model::{
    annotations::{openshift, own_cni},
    contract::{cni_plugin::Rules, user_ids::UserIds},
    kubernetes::{Meta, Pod},
};
use serde_json::json;

#[test]
fn the_ids_are_the_last_free_ones_of_the_namespaces_range() {
    let ids = |range: &str, user: i64| {
        let namespace: Meta =
            serde_json::from_value(json!({"annotations": {"openshift.io/sa.scc.uid-range": range}})).expect("metadata");
        let spec = json!({"containers": [{"name": "app", "securityContext": {"runAsUser": user}}]});
        let pod: Pod = serde_json::from_value(json!({"spec": spec})).expect("a pod");
        openshift::user_ids(&pod, Some(&namespace))
    };
    assert_eq!(ids("1000/100", 1000), UserIds { init: 1099, sidecar: 1098, wait: 1097 });
    assert_eq!(ids("1000-1099", 1098), UserIds { init: 1099, sidecar: 1097, wait: 1096 });
    for unusable in ["1000/3", "0/10", "1000/-5", "2147483647/9", "many", ""] {
        assert_eq!(ids(unusable, 7), UserIds::default(), "{unusable}");
    }
}

#[test]
fn our_network_is_added_once_in_either_of_multuss_forms() {
    for (written, with_ours) in [
        ("", "default/moorline-cni"),
        ("storage@net1, lab/fast", "storage@net1,lab/fast,default/moorline-cni"),
        (r#"[{"name": "a", "mtu": 1}]"#, r#"[{"name":"a","mtu":1},{"name":"moorline-cni","namespace":"default"}]"#),
    ] {
        assert_eq!(own_cni::with_our_network(written).as_deref(), Ok(with_ours));
        assert_eq!(own_cni::with_our_network(with_ours).as_deref(), Ok(with_ours));
        assert_eq!(own_cni::has_further_networks(with_ours), !written.is_empty());
    }
    assert!(own_cni::with_our_network("[{").is_err());
}

/// A pod and the plugin on its node may be of different releases, and must agree on this.
#[test]
fn the_test_address_of_a_pods_rules_stays_what_it_is() {
    let rules: Rules = r#"{"dnsDomain":"consul"}"#.parse().expect("rules");
    assert_eq!(rules.test_address().to_string(), "127.82.252.92:15001");
}
