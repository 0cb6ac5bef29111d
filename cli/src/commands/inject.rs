//! `moorline inject`

use std::{collections::HashMap, path::PathBuf};

use moorline_model::{consul::catalog::ClusterId, kubernetes::Meta};
use moorline_server::installation;
use moorline_webhook::{Injector, Outcome};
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

pub fn run(args: &Args) -> anyhow::Result<Report> {
    let mut config = values::load(&args.values)?;
    if config.consul.uses_tls() && config.consul.tls.ca_pem.is_empty() {
        installation::consul_settings(&mut config)?;
        anyhow::ensure!(
            !config.consul.tls.ca_pem.is_empty(),
            "injected pods carry Consul's CA, and these values do not have it: set consul.tls.caPem, or CONSUL_CACERT \
             to its file"
        );
    }
    let cluster = Some(&config.cluster_id).filter(|id| !id.is_empty()).map(|id| ClusterId::parse(id));
    let injector = Injector { cluster: cluster.transpose().map_err(anyhow::Error::msg)?, config };
    let sources = input::gather(&args.paths)?;
    let mut documents: Vec<(&Source, Document, Vec<input::Object<'_>>)> = Vec::new();
    let mut namespaces = HashMap::new();
    for source in &sources {
        for document in source.documents() {
            let document = document?;
            let objects = input::objects(source, &document)?;
            for object in objects.iter().filter(|object| object.kind == "Namespace") {
                let meta: Meta = object.read("/metadata")?;
                namespaces.insert(meta.name.clone(), meta);
            }
            documents.extend((!objects.is_empty()).then_some((source, document, objects)));
        }
    }

    anyhow::ensure!(!documents.is_empty(), input::EMPTY);

    let (mut printed, mut has_errors) = (Vec::new(), false);
    for (source, mut document, objects) in documents {
        for object in objects {
            let Some(workload) = object.workload(&args.namespace)? else { continue };
            let Some(raw) = document.value.pointer_mut(&format!("{}{}", object.at, workload.kind.template())) else {
                continue;
            };
            match injector.inject(raw, &workload.template, namespaces.get(&workload.metadata.namespace)) {
                Outcome::Patch(patch) if patch.is_empty() => {}
                Outcome::Patch(patch) => {
                    json_patch::patch(raw, &patch)?;
                    document.span = None;
                }
                Outcome::Refused(findings) => {
                    let place = format!("{}:{}", source.name, object.lines.of(&object.at));
                    let listed: String = findings.iter().map(|finding| format!("\n{finding}")).collect();
                    output::note(&format!(
                        "{place}: cannot inject {} {}:{listed}",
                        object.kind,
                        workload.metadata.path()
                    ));
                    has_errors = true;
                }
            }
        }
        printed.push(match document.span {
            Some(span) if source.text[span.clone()].ends_with('\n') => source.text[span].to_owned(),
            // A line end added after a block scalar would become part of it.
            Some(span) if !source.text[span.clone()].contains(['|', '>']) => format!("{}\n", &source.text[span]),
            _ => to_yaml(&document.value)?,
        });
    }
    // Half of the objects must not reach a `kubectl apply` at the other end of the pipe.
    Ok(Report { text: if has_errors { String::new() } else { printed.join("---\n") }, has_errors })
}

fn to_yaml(value: &Value) -> anyhow::Result<String> {
    let text = serde_saphyr::to_string(value)?;
    // The writer and kubectl follow different versions of YAML. Where they would disagree, JSON serves both.
    let reread = Source::decode(String::new(), text.as_bytes())?.documents().next().and_then(Result::ok);
    Ok(if reread.is_some_and(|document| document.value == *value) {
        text
    } else {
        format!("# JSON is YAML too.\n{value:#}\n")
    })
}
