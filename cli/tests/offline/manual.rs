//! The docs and the chart, held to the code.

use std::collections::BTreeSet;

use moorline_model::{
    config::Config, consul::servers::Servers, contract::keys, finding::Code, identity::acl::controller_policy,
};
use serde_json::json;

#[test]
fn troubleshooting_has_exactly_the_finding_codes() {
    let manual = include_str!("../../../docs/troubleshooting.md");
    let entries: BTreeSet<&str> =
        manual.lines().filter_map(|line| line.strip_prefix("### `")?.strip_suffix('`')).collect();
    assert_eq!(entries, Code::ALL.iter().map(|code| code.as_str()).collect());
}

#[test]
fn annotations_lists_every_key_on_the_right_side() {
    let (working, unsupported) = include_str!("../../../docs/annotations.md").split_once("## Not supported").unwrap();
    for key in [keys::ON_PODS, keys::FOR_DATAPLANE, keys::ON_NAMESPACES].concat() {
        assert!(working.contains(&format!("`{}`", key.trim_start_matches(keys::CONSUL_PREFIX))), "{key}");
    }
    let listed =
        unsupported.lines().filter(|line| line.starts_with('|')).flat_map(|line| line.split('`').skip(1).step_by(2));
    assert_eq!(listed.collect::<BTreeSet<_>>(), keys::UNSUPPORTED.iter().copied().collect());
}

#[test]
fn every_key_of_a_service_is_in_the_manual() {
    let manual = [include_str!("../../../docs/annotations.md"), include_str!("../../../docs/discovery.md")].concat();
    for key in keys::ON_SERVICES {
        assert!(manual.contains(&format!("{}`", key.trim_start_matches(keys::CONSUL_PREFIX))), "{key}");
    }
}

#[test]
fn the_charts_defaults_are_those_of_the_rules() {
    let values = serde_saphyr::from_str(include_str!("../../../helm/values.yaml")).unwrap();
    assert_eq!(Config::from_values(values).unwrap(), Config::default());
}

#[test]
fn the_envoy_table_has_exactly_the_keys_that_need_envoy() {
    let section = include_str!("../../../docs/annotations.md")
        .split("## ")
        .find(|part| part.starts_with("Only with Envoy"))
        .unwrap();
    let first_cells = section.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let listed: BTreeSet<&str> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert_eq!(listed, keys::FOR_DATAPLANE.iter().map(|key| key.trim_start_matches(keys::CONSUL_PREFIX)).collect());
}

#[test]
fn the_policy_to_paste_is_the_one_that_acl_setup_writes() {
    let policy = |values| controller_policy(&Config::from_values(values).unwrap(), &Servers::default());
    assert_eq!(
        include_str!("../../../examples/migration/controller-policy.hcl"),
        policy(json!({"consul": {"acls": {"meshWrite": true}}}))
    );
    assert_eq!(
        include_str!("../../../examples/migration/controller-policy-alone.hcl"),
        policy(json!({"customResources": {"enabled": true}}))
    );
}
