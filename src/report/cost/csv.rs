//! A statement as CSV.

use super::{Grouping, Statement};
use crate::report::{Part, csv_text};

/// No row holds the total, so that a column can be summed.
pub fn csv(statement: &Statement) -> anyhow::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let details: &[&str] = if statement.by == Grouping::Job { &["job_name", "user", "account"] } else { &[] };
    let names =
        [&[statement.by.name()], details, &["node_s", "total_usd"]].concat().into_iter().map(str::to_owned);
    writer.write_record(names.chain(Part::ALL.map(|part| format!("{}_usd", part.key()))))?;
    for row in &statement.rows {
        let job = row
            .job
            .as_ref()
            .map_or([""; 3], |job| [&job.job_name, &job.user, &job.account].map(String::as_str));
        let words = [row.name.as_str()].into_iter().chain(job.into_iter().take(details.len()));
        let amounts = [row.cost_usd.total].into_iter().chain(Part::ALL.map(|part| row.cost_usd[part]));
        let figures =
            [row.node_s.total.to_string()].into_iter().chain(amounts.map(|usd| format!("{usd:.4}")));
        writer.write_record(words.map(|word| csv_text(word).into_owned()).chain(figures))?;
    }
    Ok(writer.into_inner()?)
}
