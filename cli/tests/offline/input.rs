//! Manifests as users really save them, and as they get damaged.

use proptest::{collection, prelude::*, sample, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{TWO_SERVICES, deployment, moorline, report, service};

#[test]
fn a_file_saved_another_way_gives_the_same_report() {
    let crlf = TWO_SERVICES.replace('\n', "\r\n");
    let utf16 =
        |order: fn(u16) -> [u8; 2]| format!("\u{feff}{crlf}").encode_utf16().flat_map(order).collect::<Vec<u8>>();
    for variant in [
        crlf.clone().into(),
        TWO_SERVICES.replace('\n', "\r").into(),
        format!("\u{feff}{}", crlf.trim_end()).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        TWO_SERVICES.replace("---", "--- # next").into(),
        TWO_SERVICES.replace("---\n", "---\n\u{feff}").into(),
        TWO_SERVICES.replace("  ", "    ").replace("- name", "-   name").into(),
        format!("{TWO_SERVICES}...\n---\n---\n# nothing\n").into(),
        [b"# caf\xe9 ", TWO_SERVICES.as_bytes()].concat(),
    ] {
        assert_eq!(report(&variant), report(TWO_SERVICES), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn json_lists_and_streams_are_read() {
    let objects: Vec<Value> = serde_saphyr::from_multiple(TWO_SERVICES).unwrap();
    let list =
        json!({"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "List", "items": objects}]});
    let stream: String = objects.iter().map(|object| format!("{object:#}")).collect();
    for text in [list.to_string().replace(":8080", ":8080.0"), format!("{list:#}").replace("  ", "\t"), stream] {
        let workload = &report(&text)["workloads"][0];
        let line = text.lines().nth(workload["findings"][0]["line"].as_u64().unwrap() as usize - 1).unwrap();
        assert!(
            workload["services"] == json!(["ledger", "ledger-peers"]) && line.contains("\"ledger\""),
            "{workload:#}"
        );
    }
}

#[test]
fn anchors_merge_keys_and_nulls_mean_what_they_do_to_kubectl() {
    let pod = "apiVersion: v1\nkind: Pod\nx: [&a {app: a, tier: old}, &b {app: b, zone: z}]\n\
     metadata:\n  name: p\n  annotations:\n  \
               labels:\n    zone: early\n    <<: [*a, *b]\n    tier: new\n    on: x\n    empty:\n\
                spec: {containers: [{name: c, ports: [{containerPort: 0x50}], env: }]}\n";
    let selector = "app: a, zone: z, tier: new, 'true': x, empty: ''";
    assert_eq!(report(format!("{pod}{}", service("s", selector)))["workloads"][0]["services"], json!(["s"]));
}

#[test]
fn what_the_api_server_would_refuse_is_named_with_its_line() {
    let good = deployment("a", "");
    let levels: String =
        (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9))).collect();
    for (text, line, cause) in [
        (good.replace("'true'", "true"), 9, "put the value in quotes"),
        (good.replace("{app: a}", "{app: no}"), 8, "put the value in quotes"),
        (good.replace("  template", "\ttemplate"), 6, "a tab"),
        (good.replace("{name: a}", "\n  name: {{ .Values.name }}"), 5, "unrendered template"),
        (good.replace("{name: a}", "\n  name: a-{{ .Release.Name }}"), 5, "unrendered template"),
        (good.replace("spec:\n", "{{- if .Values.on }}\nspec:\n"), 5, "unrendered template"),
        (good.replace("{app: a}", "{app: 'a '}"), 8, "is no label"),
        (service("s", "app: ａ"), 6, "is no label"),
        (good.replace("kind: ", "kind:\u{a0}"), 3, "no-break space"),
        (good.replace("apps/v1", "extensions/v1beta1"), 2, "expected apps/v1"),
        (good.replace("kind: Deployment\n", ""), 2, "needs apiVersion and kind"),
        (good.replace("containerPort: 80", "containerPort: http"), 10, "containerPort"),
        (format!("a: {}{}", "[".repeat(5000), "]".repeat(5000)), 1, "limit"),
        (format!("a0: &a0 x\n{levels}"), 7, "limit"),
        ("a\0p\0i\0".into(), 1, "UTF-8"),
    ] {
        let ran = moorline(&["check", "-"], &text);
        assert!(
            ran.code == 2 && ran.err.contains(&format!("<stdin>:{line}: ")) && ran.err.contains(cause),
            "{cause}: {}",
            ran.err
        );
    }
}

#[test]
fn the_limit_on_aliases_holds_for_all_documents_and_files_together() {
    // This expands to about 20 MiB.
    let mut document = service("s", "app: a") + "a0: &a0 x\n";
    for level in 1..=5 {
        document += &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10));
    }
    assert_eq!(moorline(&["check", "-"], &document).code, 0);

    let directory = tempfile::tempdir().unwrap();
    for number in 0..20 {
        std::fs::write(directory.path().join(format!("{number}.yaml")), &document).unwrap();
    }
    let in_one_file = moorline(&["inject", "-"], document.repeat(20));
    let in_many_files = moorline(&["inject", directory.path().to_str().unwrap()], "");
    for ran in [in_one_file, in_many_files] {
        assert!(ran.code == 2 && ran.err.contains("the aliases of the whole input"), "{}", ran.err);
    }
}

#[test]
fn the_limit_on_aliases_counts_indentation_and_mappings() {
    let indented_lines = format!(r#"{}"{}"{}"#, "[".repeat(90), r"x\n".repeat(2000), "]".repeat(90));
    let nested_mappings = format!("{}x{}", "{k: ".repeat(90), "}".repeat(90));
    for value in [indented_lines, nested_mappings] {
        let copies = |anchor: &str| format!("*{anchor}, ").repeat(45);
        let bomb = format!("a: &a {value}\nb: &b [{}]\nc: [{}]\n", copies("a"), copies("b"));
        let ran = moorline(&["inject", "-"], deployment("a", "") + &bomb);
        assert!(ran.code == 2 && ran.err.contains("the aliases of the whole input"), "{}", ran.err);
    }
}

#[test]
fn a_list_whose_items_share_a_long_anchor_is_within_the_limit() {
    let variables = "{name: PASSWORD, valueFrom: {secretKeyRef: {name: database, key: password}}}, ".repeat(100);
    let mut list = format!("apiVersion: v1\nkind: List\nenv: &env [{variables}]\nitems:\n");
    for number in 0..150 {
        let spec = "{containers: [{name: a, env: *env}]}";
        list += &format!("- {{apiVersion: v1, kind: Pod, metadata: {{name: p{number}}}, spec: {spec}}}\n");
    }
    assert_eq!(moorline(&["check", "-"], list).code, 0);
}

#[test]
fn a_directory_is_walked_and_other_yaml_is_skipped_with_a_note() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(directory.path().join("deep/.git")).unwrap();
    for (name, text) in [
        ("a.YML", deployment("a", "")),
        ("deep/s.yaml", service("a", "app: a")),
        ("values.yaml", "x: 1".into()),
        ("deep/.git/b.yaml", "\t".into()),
    ] {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    let ran = moorline(&["check", directory.path().to_str().unwrap()], "");
    assert!(ran.code == 0 && ran.out.contains("ok, as a") && ran.err.contains("values.yaml:1"), "{}", ran.err);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 300, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_never_panics(
        command in sample::select(vec!["check", "inject"]),
        edits in collection::vec((any::<sample::Index>(), 0..12_usize, "[-:&*!|>{}\\[\\],'\"#%\t\n é]{0,3}|null|~|<<: \
         |---|[0-9]{1,21}"), 1..4),
    ) {
        let mut bytes = TWO_SERVICES.as_bytes().to_vec();
        for (at, length, text) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + length), text.bytes());
        }
        let ran = moorline(&[command, "-"], &bytes);
        prop_assert!(ran.code <= 2 && (ran.code < 2 || ran.err.starts_with("error: ")), "{}", ran.err);
    }
}
