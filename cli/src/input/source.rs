//! Files: finding them, decoding them and cutting them into documents.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::{
    Lines,
    yaml::{self, Problem},
};

const MAX_BYTES: u64 = 256 << 20;

pub struct Source {
    pub name: String,
    /// Whether it was found in a directory, where other YAML may lie too.
    pub was_found: bool,
    /// With `\n` for every line end.
    pub text: String,
    line_starts: Vec<usize>,
}

pub struct Document {
    pub value: Value,
    pub lines: Arc<Lines>,
    /// Its text in the source, where it has that to itself.
    pub span: Option<Range<usize>>,
}

/// The files that the arguments name: `-`, files, and the manifests under directories.
pub fn gather(arguments: &[PathBuf]) -> anyhow::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for argument in arguments {
        if !argument.is_dir() {
            sources.push(Source::read(argument)?);
            continue;
        }
        let walk = walkdir::WalkDir::new(argument).follow_links(true).sort_by_file_name().into_iter();
        for entry in
            walk.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.'))
        {
            let entry = match entry {
                Err(error) if error.loop_ancestor().is_some() => continue,
                entry => entry.with_context(|| format!("cannot list {}", argument.display()))?,
            };
            let extension = entry.path().extension().unwrap_or_default().to_ascii_lowercase();
            if entry.file_type().is_file() && ["yaml", "yml", "json"].iter().any(|known| extension == *known) {
                sources.push(Source { was_found: true, ..Source::read(entry.path())? });
            }
        }
    }
    Ok(sources)
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "<stdin>".into() } else { path.display().to_string() };
        let too_large = format!("{name} is larger than {} MiB, which is the limit; split it", MAX_BYTES >> 20);
        ensure!(is_stdin || !path.metadata().is_ok_and(|file| file.len() > MAX_BYTES), too_large);
        let mut bytes = Vec::new();
        let reader: io::Result<Box<dyn Read>> =
            if is_stdin { Ok(Box::new(io::stdin())) } else { File::open(path).map(|file| Box::new(file) as _) };
        reader
            .and_then(|reader| reader.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, too_large);
        Self::decode(name, &bytes)
    }

    pub fn decode(name: String, bytes: &[u8]) -> anyhow::Result<Self> {
        // A byte order mark overrides the encoding given.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if let Some(at) = text.find('\0') {
            let line = text[..at].matches('\n').count() + 1;
            bail!("{name}:{line}: this is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8");
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Ok(Self { name, was_found: false, text, line_starts })
    }

    /// Counted from 1, without its line end.
    pub fn line(&self, number: usize) -> &str {
        let start = self.line_starts.get(number.wrapping_sub(1)).copied().unwrap_or(self.text.len());
        self.text[start..].split('\n').next().unwrap_or_default()
    }

    fn lines_before(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset) - 1
    }

    pub fn error(&self, line: usize, cause: &str) -> anyhow::Error {
        let quoted = moorline_model::text::quoting::truncate(self.line(line), 200);
        anyhow!("{}:{line}: {cause}\n{line:>5} | {quoted}", self.name)
    }

    pub fn documents(&self) -> Box<dyn Iterator<Item = anyhow::Result<Document>> + '_> {
        if let Some(documents) = self.json_documents() {
            return Box::new(documents.into_iter().map(Ok));
        }
        Box::new(self.pieces().flat_map(|span| {
            match yaml::parse(&self.text[span.clone()], self.lines_before(span.start)) {
                Ok(parsed) => {
                    let span = (parsed.len() == 1).then_some(span);
                    parsed
                        .into_iter()
                        .map(|(value, lines)| Ok(Document { value, lines: lines.into(), span: span.clone() }))
                        .collect()
                }
                Err(problem) => vec![Err(self.explain(&problem, span))],
            }
        }))
    }

    /// JSON objects may follow each other with nothing between them, which YAML does not allow.
    fn json_documents(&self) -> Option<Vec<Document>> {
        let mut stream = serde_json::Deserializer::from_str(&self.text).into_iter::<Value>();
        let (mut documents, mut start) = (Vec::new(), 0);
        while let Some(value) = stream.next() {
            let value = value.ok().filter(Value::is_object)?;
            let span = std::mem::replace(&mut start, stream.byte_offset())..start;
            let parsed = yaml::parse(&self.text[span.clone()], self.lines_before(span.start));
            let lines = parsed.ok().and_then(|mut parsed| parsed.pop()).map(|(_, lines)| lines).unwrap_or_default();
            documents.push(Document { value, lines: lines.into(), span: None });
        }
        Some(documents)
    }

    /// kubectl cuts at each `---` line before it parses.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let is_blank = |text: &str| text.trim().is_empty() || text.trim_start().starts_with('#');
        let is_separator =
            move |line: &str| line.trim_start_matches('\u{feff}').strip_prefix("---").is_some_and(is_blank);
        let separators = self.line_starts.iter().enumerate().filter_map(move |(index, &start)| {
            let line = self.line(index + 1);
            is_separator(line).then(|| start..self.text.len().min(start + line.len() + 1))
        });
        let end = self.text.len();
        let pieces = separators
            .chain(std::iter::once(end..end))
            .scan(0, |start, separator| Some(std::mem::replace(start, separator.end)..separator.start));
        pieces.filter(move |span| !self.text[span.clone()].lines().all(|line| is_blank(line) || line.starts_with('%')))
    }

    /// The parser's own words rarely name the commonest causes.
    fn explain(&self, problem: &Problem, span: Range<usize>) -> anyhow::Error {
        let (first, last) =
            (self.lines_before(span.start) + 1, self.lines_before(span.end.saturating_sub(1).max(span.start)) + 1);
        let line = problem.line.clamp(first, last);
        let is_template = |&number: &usize| {
            let text = self.line(number).trim_start();
            text.starts_with("{{") || number == line && text.contains("{{")
        };
        let has_tab = |&number: &usize| {
            self.line(number).chars().take_while(|c| c.is_whitespace() || *c == '-').any(|c| c == '\t')
        };
        if problem.cause.contains("limit") {
            self.error(line, &problem.cause)
        } else if let Some(line) = (first..=line).rev().find(is_template) {
            self.error(line, super::objects::UNRENDERED)
        } else if let Some(line) = (line..=last.min(line + 1)).find(has_tab) {
            self.error(line, "a tab is used for indentation, which YAML forbids; use spaces")
        } else if let Some(line) = (first..=line).rev().take(2).find(|&number| self.line(number).contains('\u{a0}')) {
            self.error(line, "a no-break space, as pasted from a web page, is no space to YAML; retype it")
        } else {
            self.error(line, &format!("this is not valid YAML or JSON: {}", problem.cause))
        }
    }
}
