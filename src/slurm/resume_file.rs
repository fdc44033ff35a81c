//! The JSON that Slurm offers the resume hook, in the shapes before and since 23.02.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

#[derive(Debug, Deserialize, PartialEq, Eq)]
pub struct ResumedJob {
    pub job_id: u32,
    /// A hostlist.
    #[serde(alias = "nodes_alloc")]
    pub nodes: String,
}

/// The file's text, if [`parse`] takes it and it has at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > limit {
        return Err(format!("it is over the limit of {} MiB", limit >> 20));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| parse(text).is_ok());
    text.ok_or_else(|| "it is not the JSON that Slurm writes".into())
}

pub fn parse(text: &str) -> serde_json::Result<Vec<ResumedJob>> {
    #[derive(Deserialize)]
    struct File {
        jobs: Option<Vec<ResumedJob>>,
    }
    Ok(serde_json::from_str::<File>(text)?.jobs.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_shapes_give_the_same_jobs() {
        let old = parse(include_str!("../../tests/data/slurm/22.05/resume-file.json")).unwrap();
        let new = parse(include_str!("../../tests/data/slurm/24.11/resume-file.json")).unwrap();
        assert_eq!(old, new);
        assert_eq!((old.len(), &old[2]), (4, &ResumedJob { job_id: 9, nodes: "n7".into() }));
    }
}
