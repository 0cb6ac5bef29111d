//! Finds files, decodes them, and cuts them into documents.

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
    yaml::{self, CopyBudget, Parsed, Problem},
};

/// A file is held in memory whole. A dump of a large cluster's workloads is still well below this.
const MAX_BYTES: u64 = 256 << 20;

/// An error quotes this much of its line, because JSON may have a whole file on one.
const MAX_QUOTED: usize = 200;

pub struct Source {
    pub name: String,
    /// Whether it was found in a directory, where other YAML may lie too.
    pub was_found: bool,
    /// Every line of it ends in `\n`, however the file was saved.
    pub text: String,
    line_starts: Vec<usize>,
    copy_budget: CopyBudget,
}

#[derive(Clone)]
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
        if argument.is_dir() {
            gather_directory(argument, &mut sources)?;
        } else {
            sources.push(Source::read(argument)?);
        }
    }
    let copy_budget = CopyBudget::default();
    for source in &mut sources {
        source.copy_budget = copy_budget.clone();
    }
    Ok(sources)
}

fn gather_directory(directory: &Path, sources: &mut Vec<Source>) -> anyhow::Result<()> {
    let is_hidden =
        |entry: &walkdir::DirEntry| entry.depth() > 0 && entry.file_name().to_string_lossy().starts_with('.');
    let walk = walkdir::WalkDir::new(directory).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry)) {
        let entry = match entry {
            // A link to a folder above leads only to files that are read anyway.
            Err(error) if error.loop_ancestor().is_some() => continue,
            entry => entry.with_context(|| format!("cannot list {}", directory.display()))?,
        };
        let extension = entry.path().extension().unwrap_or_default().to_ascii_lowercase();
        if entry.file_type().is_file() && matches!(extension.to_str(), Some("yaml" | "yml" | "json")) {
            sources.push(Source { was_found: true, ..Source::read(entry.path())? });
        }
    }
    Ok(())
}

/// Reads one byte past the limit at most, which is enough to tell that there are too many.
fn read_limited(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_blank_or_comment(text: &str) -> bool {
    let text = text.trim_start();
    text.is_empty() || text.starts_with('#')
}

/// Files that were joined with `cat` can have a byte order mark before a separator.
fn is_separator(line: &str) -> bool {
    line.trim_start_matches('\u{feff}').strip_prefix("---").is_some_and(is_blank_or_comment)
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "<stdin>".into() } else { path.display().to_string() };
        let too_large = format!("{name} is larger than {} MiB, which is the limit; split it", MAX_BYTES >> 20);
        ensure!(is_stdin || !path.metadata().is_ok_and(|file| file.len() > MAX_BYTES), too_large);
        let bytes = if is_stdin { read_limited(io::stdin()) } else { File::open(path).and_then(read_limited) };
        let bytes = bytes.with_context(|| format!("cannot read {name}"))?;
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
        let text = if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() };
        let mut line_starts = vec![0];
        line_starts.extend(text.match_indices('\n').map(|(at, _)| at + 1));
        Ok(Self { name, was_found: false, text, line_starts, copy_budget: CopyBudget::default() })
    }

    /// The line with this number, counted from 1, without its line end. It is empty past the end.
    pub fn line(&self, number: usize) -> &str {
        let start = self.line_starts.get(number.wrapping_sub(1)).copied().unwrap_or(self.text.len());
        self.text[start..].split('\n').next().unwrap_or_default()
    }

    fn lines_before(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset) - 1
    }

    pub fn error(&self, line: usize, cause: &str) -> anyhow::Error {
        let quoted = moorline_model::text::quoting::truncate(self.line(line), MAX_QUOTED);
        anyhow!("{}:{line}: {cause}\n{line:>5} | {quoted}", self.name)
    }

    /// YAML is parsed one document at a time, so that a large file need not be in memory twice.
    pub fn documents(&self) -> Box<dyn Iterator<Item = anyhow::Result<Document>> + '_> {
        match self.json_documents() {
            Some(documents) => Box::new(documents.into_iter().map(Ok)),
            None => Box::new(self.pieces().into_iter().flat_map(|piece| self.yaml_documents(piece))),
        }
    }

    fn parse(&self, span: Range<usize>) -> Result<Vec<Parsed>, Problem> {
        yaml::parse(&self.text[span.clone()], self.lines_before(span.start), &self.copy_budget)
    }

    fn yaml_documents(&self, piece: Range<usize>) -> Vec<anyhow::Result<Document>> {
        let parsed = match self.parse(piece.clone()) {
            Ok(parsed) => parsed,
            Err(problem) => return vec![Err(self.explain(&problem, piece))],
        };
        let span = if parsed.len() == 1 { Some(piece) } else { None };
        let document = |Parsed { value, lines }| Ok(Document { value, lines: lines.into(), span: span.clone() });
        parsed.into_iter().map(document).collect()
    }

    /// Gives `None` unless the whole text is JSON objects. They may follow each other with nothing between them, which
    /// YAML does not allow.
    fn json_documents(&self) -> Option<Vec<Document>> {
        let mut stream = serde_json::Deserializer::from_str(&self.text).into_iter::<Value>();
        let mut documents = Vec::new();
        let mut start = 0;
        while let Some(value) = stream.next() {
            let value = value.ok().filter(Value::is_object)?;
            let end = stream.byte_offset();
            // Only the YAML parser tells on which line each part stands.
            let as_yaml = self.parse(start..end).unwrap_or_default().pop();
            let lines = as_yaml.map(|parsed| parsed.lines).unwrap_or_default();
            documents.push(Document { value, lines: lines.into(), span: None });
            start = end;
        }
        Some(documents)
    }

    /// Cuts the text at each `---` line, as kubectl does before it parses, and drops the pieces that hold no value.
    fn pieces(&self) -> Vec<Range<usize>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        for (number, &line_start) in (1..).zip(&self.line_starts) {
            let line = self.line(number);
            if is_separator(line) {
                pieces.push(start..line_start);
                start = self.text.len().min(line_start + line.len() + 1);
            }
        }
        pieces.push(start..self.text.len());

        let holds_a_value = |line: &str| !is_blank_or_comment(line) && !line.starts_with('%');
        pieces.retain(|piece| self.text[piece.clone()].lines().any(holds_a_value));
        pieces
    }

    /// The parser's own words rarely name the commonest causes.
    fn explain(&self, problem: &Problem, span: Range<usize>) -> anyhow::Error {
        let first = self.lines_before(span.start) + 1;
        let last = self.lines_before(span.end.saturating_sub(1).max(span.start)) + 1;
        let line = problem.line.clamp(first, last);
        if problem.cause.contains("limit") {
            return self.error(line, &problem.cause);
        }

        // The parser often stumbles some way after the mistake, so each usual cause is looked for near that line.
        let before = (first..=line).rev();
        if let Some(found) = before.clone().find(|&number| self.has_template(number, line)) {
            return self.error(found, super::objects::UNRENDERED);
        }
        let mut this_and_the_next = line..=last.min(line + 1);
        if let Some(found) = this_and_the_next.find(|&number| self.is_indented_with_a_tab(number)) {
            return self.error(found, "a tab is used for indentation, which YAML forbids; use spaces");
        }
        let mut this_and_the_one_before = before.take(2);
        if let Some(found) = this_and_the_one_before.find(|&number| self.line(number).contains('\u{a0}')) {
            return self.error(found, "a no-break space, as pasted from a web page, is no space to YAML; retype it");
        }
        self.error(line, &format!("this is not valid YAML or JSON: {}", problem.cause))
    }

    /// In the middle of a line `{{` may be valid text, so there it counts only on the line that has failed.
    fn has_template(&self, number: usize, failed_line: usize) -> bool {
        let text = self.line(number).trim_start();
        text.starts_with("{{") || (number == failed_line && text.contains("{{"))
    }

    fn is_indented_with_a_tab(&self, number: usize) -> bool {
        let mut indentation = self.line(number).chars().take_while(|c| c.is_whitespace() || *c == '-');
        indentation.any(|c| c == '\t')
    }
}
