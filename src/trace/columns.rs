//! The fields that Slurm's formats share, the names they go by, and which of them a trace needs.

use std::ops::{Index, IndexMut};

use super::TraceError;

macro_rules! columns {
    ($($column:ident: $name:literal $(| $alias:literal)*,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Column { $($column,)* }

        const SPELLINGS: &[(Column, &[&str])] = &[$((Column::$column, &[$name $(, $alias)*]),)*];
    };
}

// sacct's name comes first; then jobcomp's, and what sacct's default width leaves of its own.
columns! {
    JobId: "JobID",
    JobIdRaw: "JobIDRaw",
    ArrayJob: "ArrayJobId",
    ArrayTask: "ArrayTaskId",
    HetJob: "HetJobId",
    HetOffset: "HetJobOffset",
    Submit: "Submit" | "SubmitTime",
    Eligible: "Eligible" | "EligibleTime",
    Start: "Start" | "StartTime",
    End: "End" | "EndTime",
    Elapsed: "Elapsed",
    ElapsedRaw: "ElapsedRaw",
    Limit: "Timelimit",
    LimitRaw: "TimelimitRaw" | "TimelimitR",
    State: "State" | "JobState",
    Nodes: "NNodes" | "NodeCnt" | "Nodes",
    AllocNodes: "AllocNodes",
    ReqNodes: "ReqNodes",
    Cpus: "NCPUS" | "ProcCnt" | "CPUs",
    AllocCpus: "AllocCPUS",
    ReqCpus: "ReqCPUS",
    ReqMem: "ReqMem",
    AllocTres: "AllocTRES" | "Tres",
    ReqTres: "ReqTRES",
    Gres: "AllocGRES",
    ReqGres: "ReqGRES",
    NodeList: "NodeList",
    Partition: "Partition",
    User: "User" | "UserId",
    Account: "Account",
    Exclusive: "Exclusive",
    Requeue: "Requeue",
    FreeText: "JobName" | "Comment" | "AdminComment" | "SystemComment" | "SubmitLine" | "WorkDir"
        | "Constraints" | "Extra",
}

impl Column {
    /// Ignores case, spaces and punctuation, and a width such as `%20`.
    pub fn named(text: &str) -> Option<Column> {
        let text = text.split('%').next().unwrap_or(text);
        let letters = || text.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase());
        let matches = |name: &&str| letters().eq(name.bytes().map(|byte| byte.to_ascii_lowercase()));
        SPELLINGS.iter().find(|(_, names)| names.iter().any(matches)).map(|&(column, _)| column)
    }

    pub fn name(self) -> &'static str {
        SPELLINGS[self as usize].1[0]
    }
}

/// One record's cells. A column that the file lacks is `None`, which is not an empty cell.
pub struct Row<'a>([Option<&'a str>; SPELLINGS.len()]);

impl<'a> Row<'a> {
    pub fn new() -> Row<'a> {
        Row([None; SPELLINGS.len()])
    }

    /// The first of `columns` that has a value, and the value.
    pub fn first(&self, columns: &[Column]) -> Option<(Column, &'a str)> {
        columns.iter().find_map(|&column| Some((column, self[column].filter(|cell| !is_unset(cell))?)))
    }

    pub fn text(&self, column: Column) -> &'a str {
        self[column].unwrap_or("")
    }
}

impl<'a> Index<Column> for Row<'a> {
    type Output = Option<&'a str>;
    fn index(&self, column: Column) -> &Option<&'a str> {
        &self.0[column as usize]
    }
}

impl IndexMut<Column> for Row<'_> {
    fn index_mut(&mut self, column: Column) -> &mut Self::Output {
        &mut self.0[column as usize]
    }
}

pub fn is_one_of(cell: &str, words: &[&str]) -> bool {
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn is_unset(cell: &str) -> bool {
    is_one_of(cell, &["", "Unknown", "None", "(null)", "null", "N/A", "NA", "-"])
}

/// The meaning of each cell of a table's rows.
#[derive(Debug)]
pub struct Header(pub Vec<Option<Column>>);

impl Header {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Header {
        let mut names: Vec<_> = names.into_iter().collect();
        // `sacct -p` ends every line with a separator.
        while names.pop_if(|name| name.trim().is_empty()).is_some() {}
        Header(names.into_iter().map(Column::named).collect())
    }

    pub fn known(&self) -> usize {
        self.0.iter().flatten().count()
    }

    pub fn check(&self) -> Result<(), TraceError> {
        use Column::*;
        let any = |columns: &[Column]| self.0.iter().flatten().any(|column| columns.contains(column));
        let sizes = [Nodes, AllocNodes, ReqNodes, Cpus, AllocCpus, ReqCpus, AllocTres, ReqTres];
        let needs = [
            ("JobID", any(&[JobId, JobIdRaw])),
            ("Submit (or Eligible)", any(&[Submit, Eligible])),
            ("Elapsed (or Start and End)", any(&[Elapsed, ElapsedRaw]) || any(&[Start]) && any(&[End])),
            ("NNodes (or NCPUS or AllocTRES)", any(&sizes)),
        ];
        let missing: Vec<_> = needs.iter().filter(|need| !need.1).map(|need| need.0).collect();
        if missing.is_empty() { Ok(()) } else { Err(TraceError::MissingColumns(missing)) }
    }
}
