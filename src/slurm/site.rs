//! The site's slurm.conf without our include file, read by the rules of Slurm's own parser.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::conf::{GRES_FILE, INCLUDE_FILE};
use crate::policy::Conf;

const MAX_INCLUDE_DEPTH: usize = 16;
const MAX_FILES: usize = 1000;
/// A line that starts with one of these describes a thing, and the line's other keys belong to that thing.
const OTHER_RECORDS: [&str; 4] = ["nodeset", "downnodes", "frontendname", "poweraction"];

#[derive(Debug, Default)]
pub struct Site {
    /// Every value of each key, in the order of the file. The keys are in lower case.
    settings: BTreeMap<String, Vec<String>>,
    pub includes_ours: bool,
    /// It does so by a path, which a configless controller does not follow.
    pub includes_by_path: bool,
    /// Keys that are set after that Include, and so beat ours.
    pub after_ours: Vec<String>,
    /// The hostlist of each `NodeName` line.
    pub nodes: Vec<String>,
    /// The settings of each of those lines, with those that it inherits.
    pub(crate) node_settings: Vec<Conf>,
    /// gres.conf includes our file.
    pub(crate) includes_our_gres: bool,
    /// The nodes learn of their GPUs from a file that is not ours.
    pub(crate) has_own_gres: bool,
    /// Each partition's name and settings, with those that it inherits.
    pub partitions: Vec<(String, Conf)>,
    /// What our node lines inherit from `NodeName=DEFAULT`.
    pub node_defaults: Conf,
    /// What our partition lines inherit from `PartitionName=DEFAULT`.
    pub partition_defaults: Conf,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("cannot read {}: {}; check the path and its permissions", .0.display(), .1)]
    File(PathBuf, io::Error),
    #[error("{}:{line}: {cause}", file.display())]
    Line { file: PathBuf, line: usize, cause: String },
}

impl Site {
    /// Fails if any part is unreadable, since our lines would then override settings unseen.
    ///
    /// A machine without a slurm.conf has an empty one.
    pub fn load(conf: &Path) -> Result<Site, Unreadable> {
        match Reader::read(conf) {
            Reader { site, error: None, .. } => Ok(site),
            Reader { error: Some(error), .. } => Err(error),
        }
    }

    /// The parts that are readable, for a caller that writes nothing to Slurm.
    pub fn read(conf: &Path) -> Site {
        Reader::read(conf).site
    }

    /// The value in force, which is the last.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).last().map(String::as_str)
    }

    /// For a key that may be repeated, such as `SlurmctldHost`.
    pub fn all(&self, key: &str) -> &[String] {
        self.settings.get(&key.to_ascii_lowercase()).map_or(&[], Vec::as_slice)
    }

    /// The entries of a comma-separated value.
    pub fn items(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split(',').filter(|item| !item.is_empty())
    }

    /// Whether such a value has `name` or `name=…`.
    pub fn has_item(&self, key: &str, name: &str) -> bool {
        self.items(key).any(|item| item.split('=').next().is_some_and(|word| word.eq_ignore_ascii_case(name)))
    }

    pub fn default_partition(&self) -> Option<&str> {
        let last = self.partitions.iter().rfind(|(_, conf)| conf.get("Default").is_some_and(is_yes));
        last.map(|(name, _)| name.as_str())
    }
}

/// Slurm's words for true.
pub(super) fn is_yes(value: &str) -> bool {
    ["yes", "up", "true", "1"].iter().any(|word| word.eq_ignore_ascii_case(value))
}

#[derive(Default)]
struct Reader {
    site: Site,
    /// Slurm takes every relative Include from the directory of slurm.conf, also in a file that lies elsewhere.
    main: PathBuf,
    files: usize,
    /// Unlike the site's field, this goes on past our Include.
    partition_defaults: Conf,
    /// The first.
    error: Option<Unreadable>,
}

impl Reader {
    fn read(conf: &Path) -> Reader {
        let mut reader = Reader { main: conf.to_owned(), ..Reader::default() };
        reader.read_file(conf, 0);
        reader.read_gres();
        reader
    }

    fn read_gres(&mut self) {
        let lines = |name: &str| match fs::read(self.main.with_file_name(name)) {
            Ok(bytes) => Some(logical_lines(&String::from_utf8_lossy(&bytes))),
            Err(error) => (error.kind() == io::ErrorKind::NotFound).then(Vec::new),
        };
        // The Toolkit's file is readable only by Slurm's user.
        let has = |name: &str, test: fn(&str) -> bool| Some(lines(name)?.iter().any(|(_, line)| test(line)));
        self.site.includes_our_gres = has("gres.conf", |line| line.contains(GRES_FILE)) == Some(true);
        // A cluster that has run without our file, and has none here, has its own on the nodes.
        let has_run = has(GRES_FILE, |line| line.contains("Name=gpu File=")) == Some(true);
        self.site.has_own_gres = !self.site.includes_our_gres
            && (has_run || has("gres.conf", |line| !line.trim().is_empty()) != Some(false));
    }

    fn read_file(&mut self, file: &Path, depth: usize) {
        self.files += 1;
        let bytes = match fs::read(file) {
            Ok(bytes) => bytes,
            Err(error) if depth == 0 && error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => {
                self.error.get_or_insert(Unreadable::File(file.to_owned(), error));
                return;
            }
        };
        for (line, text) in logical_lines(&String::from_utf8_lossy(&bytes)) {
            let taken = match text.split_whitespace().collect::<Vec<_>>()[..] {
                [word, path] if word.eq_ignore_ascii_case("include") => self.include(path, depth),
                _ => pairs(&text).map(|pairs| self.take(pairs)),
            };
            if let Err(cause) = taken {
                self.error.get_or_insert(Unreadable::Line { file: file.to_owned(), line, cause });
            }
        }
    }

    fn include(&mut self, path: &str, depth: usize) -> Result<(), String> {
        let path = match self.site.get("ClusterName") {
            Some(cluster) => path.replace("%c", &cluster.to_ascii_lowercase()),
            None if path.contains("%c") => {
                return Err("%c needs a ClusterName; set it above this line".into());
            }
            None => path.to_owned(),
        };
        if Path::new(&path).ends_with(INCLUDE_FILE) {
            (self.site.includes_ours, self.site.includes_by_path) = (true, path != INCLUDE_FILE);
        } else if path.contains('*') {
            return Err(format!("Slurm does not expand {path}; give each file an Include of its own"));
        } else if depth >= MAX_INCLUDE_DEPTH || self.files >= MAX_FILES {
            return Err(format!(
                "the includes are over {MAX_INCLUDE_DEPTH} deep or {MAX_FILES} files; does a file include itself?"
            ));
        } else {
            self.read_file(&self.main.with_file_name("").join(path), depth + 1);
        }
        Ok(())
    }

    fn take(&mut self, pairs: Vec<(String, String)>) {
        let Some(((key, name), rest)) = pairs.split_first() else { return };
        let site = &mut self.site;
        let (is_default, precedes_ours) = (name.eq_ignore_ascii_case("DEFAULT"), !site.includes_ours);
        match key.to_ascii_lowercase().as_str() {
            "nodename" if !is_default => {
                site.nodes.push(name.clone());
                site.node_settings.push(overlaid(&site.node_defaults, rest));
            }
            "nodename" if precedes_ours => site.node_defaults = overlaid(&site.node_defaults, rest),
            "nodename" => {}
            "partitionname" if is_default => {
                self.partition_defaults = overlaid(&self.partition_defaults, rest);
                if precedes_ours {
                    site.partition_defaults = self.partition_defaults.clone();
                }
            }
            "partitionname" => site.partitions.push((name.clone(), overlaid(&self.partition_defaults, rest))),
            key if OTHER_RECORDS.contains(&key) => {}
            _ => {
                for (key, value) in pairs {
                    site.settings.entry(key.to_ascii_lowercase()).or_default().push(value);
                    site.after_ours.extend((!precedes_ours).then_some(key));
                }
            }
        }
    }
}

fn overlaid(base: &Conf, pairs: &[(String, String)]) -> Conf {
    let mut all = base.0.clone();
    for pair in pairs {
        all.retain(|(key, _)| !key.eq_ignore_ascii_case(&pair.0));
        all.push(pair.clone());
    }
    Conf(all)
}

/// Lines with their numbers: without comments and escapes, and joined where a backslash continues them.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut continued) = (Vec::<(usize, String)>::new(), false);
    for (number, physical) in (1..).zip(text.lines()) {
        let mut joined = lines.pop_if(|_| continued).unwrap_or((number, String::new()));
        continued = false;
        let mut chars = physical.chars();
        while let Some(c) = chars.next() {
            let rest = chars.as_str();
            // Only a comment may follow a continuing backslash, after a space: `\#` is an escape.
            let ends =
                || rest.trim().is_empty() || !rest.starts_with('#') && rest.trim_start().starts_with('#');
            match c {
                '#' => break,
                '\\' if ends() => {
                    continued = true;
                    break;
                }
                '\\' => joined.1.extend(chars.next()),
                _ => joined.1.push(c),
            }
        }
        lines.push(joined);
    }
    lines
}

/// The `Key=value` and `Key="some value"` pairs of a line. Spaces may surround the `=`.
fn pairs(line: &str) -> Result<Vec<(String, String)>, String> {
    let (mut rest, mut pairs) = (line.trim(), Vec::new());
    while !rest.is_empty() {
        let Some((key, value, after)) = first_pair(rest) else {
            let start: String = rest.chars().take(60).collect();
            return Err(format!(
                "Slurm cannot read {start:?}; write Key=value, and quote a value that has spaces"
            ));
        };
        pairs.push((key.to_owned(), value.to_owned()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

fn first_pair(text: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = text.split_once('=')?;
    // Slurm accepts `+=` and its like, and in this file takes them for `=`.
    let (key, rest) = (key.strip_suffix(['+', '-', '*', '/']).unwrap_or(key).trim_end(), rest.trim_start());
    let is_key = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    let quoted = rest.strip_prefix('"').and_then(|inner| inner.split_once('"'));
    let (value, after) = quoted
        .filter(|(_, after)| after.chars().next().is_none_or(char::is_whitespace))
        .unwrap_or_else(|| rest.split_once(char::is_whitespace).unwrap_or((rest, "")));
    (is_key && !rest.is_empty()).then_some((key, value, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first file is slurm.conf.
    fn load(files: &[(&str, &str)]) -> Result<Site, String> {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("sub")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        Site::load(&dir.path().join(files[0].0)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_value_is_the_same_however_it_is_written() {
        for (text, value) in [
            ("  key\t=  a,b # c\r\n", "a,b"),
            ("Key=a,\\\r\nb\r\n", "a,b"),
            ("Key=a,\\ # why\nb", "a,b"),
            ("# Key=c \\\nKey=a,b", "a,b"),
            ("Key=c\nKEY=\"a b\"", "a b"),
            ("Key=a\\#b\\\\#c", "a#b\\"),
            ("Key=a=1\nNodeName=n Key=2\nNodeSet=s Key=3", "a=1"),
            ("Other=1 Key+=2", "2"),
        ] {
            assert_eq!(load(&[("slurm.conf", text)]).unwrap().get("Key"), Some(value), "{text:?}");
        }
    }

    #[test]
    fn includes_are_found_from_the_main_directory() {
        let main = ("slurm.conf", "ClusterName=Lab\ninclude sub/%c.conf\n");
        let site = load(&[main, ("sub/lab.conf", "Include more.conf"), ("more.conf", "Key=1")]);
        assert_eq!(site.unwrap().get("Key"), Some("1"));
    }

    #[test]
    fn only_the_defaults_above_our_include_reach_our_lines() {
        let text = "NodeName=default Weight=1 Port=9\nNodeName=DEFAULT weight=2\nPartitionName=DEFAULT MaxTime=5\n\
            Include ebbtide.conf\nNodeName=DEFAULT Weight=3\nPartitionName=DEFAULT Default=YES\nPartitionName=p";
        let site = load(&[("slurm.conf", text)]).unwrap();
        assert_eq!(["Weight", "Port"].map(|key| site.node_defaults.get(key)), [Some("2"), Some("9")]);
        assert_eq!((site.partition_defaults.0.len(), site.default_partition()), (1, Some("p")));
        assert!(site.nodes.is_empty());
    }

    #[test]
    fn what_slurm_cannot_read_is_an_error() {
        for (text, cause) in [
            ("Include gone.conf", "gone.conf: No such file"),
            ("Include sub", "sub: Is a directory"),
            ("\nInclude sub/*.conf", "slurm.conf:2: Slurm does not expand"),
            ("Include %c.conf", "needs a ClusterName"),
            ("Include slurm.conf\nInclude slurm.conf", "include itself"),
            ("A=1\\\n\nPrivateData=jobs, usage", "slurm.conf:3: Slurm cannot read \"usage\""),
        ] {
            let error = load(&[("slurm.conf", text)]).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
