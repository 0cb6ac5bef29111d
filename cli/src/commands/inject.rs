//! `moorline inject` prints manifests as the webhook would change them.

use std::{collections::HashMap, path::PathBuf};

use moorline_model::{
    consul::catalog::ClusterId,
    kubernetes::{LimitRange, Meta},
};
use moorline_server::installation;
use moorline_webhook::{ClusterFacts, Injector, Outcome};
use serde_json::Value;

use crate::{
    input::{self, Document, Source},
    output::{self, Report},
    values,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  moorline inject --values my-values.yaml app.yaml | kubectl apply -f -")]
pub struct Args {
    /// Manifests; - is standard input
    #[arg(value_name = "FILE|DIR|-", required = true)]
    paths: Vec<PathBuf>,
    /// The chart's values, to inject as the installed webhook would
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    /// For objects that name no namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
}

/// A document that holds at least one object.
struct Manifest<'a> {
    source: &'a Source,
    document: Document,
    objects: Vec<input::Object<'a>>,
}

/// What the input says of its namespaces. It holds also for the workloads that stand before it.
#[derive(Default)]
struct Namespaces {
    metadata: HashMap<String, Meta>,
    limit_ranges: HashMap<String, Vec<LimitRange>>,
}

impl Namespaces {
    fn add(&mut self, object: &input::Object<'_>, default_namespace: &str) -> anyhow::Result<()> {
        if object.kind == "Namespace" {
            let meta: Meta = object.read("/metadata")?;
            self.metadata.insert(meta.name.clone(), meta);
        } else if object.api_version == "v1" && object.kind == "LimitRange" {
            let range: LimitRange = object.read("")?;
            let stated = range.metadata.namespace.as_str();
            let namespace = if stated.is_empty() { default_namespace } else { stated };
            self.limit_ranges.entry(namespace.into()).or_default().push(range);
        }
        Ok(())
    }

    fn facts(&self, namespace: &str) -> ClusterFacts<'_> {
        ClusterFacts {
            namespace: self.metadata.get(namespace),
            limit_ranges: self.limit_ranges.get(namespace).map_or(&[], Vec::as_slice),
            ..ClusterFacts::default()
        }
    }
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
    let injector = injector(args)?;
    let sources = input::gather(&args.paths)?;
    let mut manifests = Vec::new();
    let mut namespaces = Namespaces::default();
    for source in &sources {
        for document in source.documents() {
            let document = document?;
            let objects = input::objects(source, document.clone())?;
            for object in &objects {
                namespaces.add(object, &args.namespace)?;
            }
            if !objects.is_empty() {
                manifests.push(Manifest { source, document, objects });
            }
        }
    }
    anyhow::ensure!(!manifests.is_empty(), input::EMPTY);

    let mut printed = Vec::new();
    let mut has_errors = false;
    for mut manifest in manifests {
        let refused = manifest.inject(&injector, &namespaces, &args.namespace)?;
        if refused > 0 {
            has_errors = true;
        }
        printed.push(manifest.text()?);
    }
    // Half of the objects must not reach a `kubectl apply` at the other end of the pipe.
    Ok(Report { text: if has_errors { String::new() } else { printed.join("---\n") }, has_errors })
}

fn injector(args: &Args) -> anyhow::Result<Injector> {
    let mut config = values::load(&args.values)?;
    if config.consul.uses_tls() && config.consul.tls.ca_pem.is_empty() {
        installation::consul_settings(&mut config)?;
        anyhow::ensure!(
            !config.consul.tls.ca_pem.is_empty(),
            "injected pods carry Consul's CA, and these values do not have it: set consul.tls.caPem, or CONSUL_CACERT \
             to its file"
        );
    }
    let cluster = match config.cluster_id.as_str() {
        "" => None,
        id => Some(ClusterId::parse(id).map_err(anyhow::Error::msg)?),
    };
    Ok(Injector { config, cluster })
}

impl Manifest<'_> {
    /// Patches each workload of the document, and gives how many are refused. A refusal is printed at once, so that it is not
    /// lost if a later object cannot be read.
    fn inject(
        &mut self,
        injector: &Injector,
        namespaces: &Namespaces,
        default_namespace: &str,
    ) -> anyhow::Result<usize> {
        let mut refused = 0;
        for object in &self.objects {
            let Some(workload) = object.workload(default_namespace)? else { continue };
            let template_pointer = format!("{}{}", object.at, workload.kind.template());
            let Some(template) = self.document.value.pointer_mut(&template_pointer) else { continue };
            match injector.inject_among(template, &workload.template, namespaces.facts(&workload.metadata.namespace)) {
                Outcome::Patch(patch) if patch.is_empty() => {}
                Outcome::Patch(patch) => {
                    json_patch::patch(template, &patch)?;
                    self.document.span = None;
                }
                Outcome::Refused(findings) => {
                    let place = format!("{}:{}", self.source.name, object.lines.of(&object.at));
                    let mut message = format!("{place}: cannot inject {} {}:", object.kind, workload.metadata.path());
                    for finding in findings {
                        message += &format!("\n{finding}");
                    }
                    output::note(&message);
                    refused += 1;
                }
            }
        }
        Ok(refused)
    }

    /// A document that is unchanged keeps its own text, with its comments.
    fn text(&self) -> anyhow::Result<String> {
        if let Some(span) = self.document.span.clone() {
            let original = &self.source.text[span];
            if original.ends_with('\n') {
                return Ok(original.into());
            }
            // A line end that is added after a block scalar would become part of it.
            if !original.contains(['|', '>']) {
                return Ok(format!("{original}\n"));
            }
        }
        to_yaml(&self.document.value)
    }
}

fn to_yaml(value: &Value) -> anyhow::Result<String> {
    let text = serde_saphyr::to_string(value)?;
    // The writer and kubectl follow different versions of YAML. Where they would disagree, JSON serves both.
    let reread = Source::decode(String::new(), text.as_bytes())?.documents().next();
    let means_the_same = matches!(reread, Some(Ok(document)) if document.value == *value);
    Ok(if means_the_same { text } else { format!("# JSON is YAML too.\n{value:#}\n") })
}
