//! Reads a job history in any supported format, as a stream and within fixed limits.
//!
//! Every record becomes a job or is counted under a reason. What could be read two ways is refused.
//! `docs/traces.md` states the rules.

mod collect;
mod columns;
mod dates;
mod detect;
mod error;
mod input;
pub mod job;
mod jobcomp;
mod json;
mod record;
mod swf;
mod table;
mod values;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

pub use dates::DateOrder;
use detect::Layout;
pub use error::{EXPORT_COMMAND, Place, TraceError};
use input::Lines;
use job::{Format, Trace};
use record::Records;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The columns of a table with no header, as given to `sacct --format`.
    pub columns: Option<String>,
    /// The IANA zone of times that carry no offset. UTC by default.
    pub timezone: Option<String>,
    /// How to read a date such as 01/02/2024. By default, other rows must settle it.
    pub date_order: Option<DateOrder>,
}

/// Reads a file, or standard input when `path` is `-`. Errors do not repeat the path.
pub fn read(path: &Path, options: &Options) -> Result<Trace, TraceError> {
    if path == Path::new("-") {
        read_from(io::stdin().lock(), options)
    } else {
        read_from(File::open(path)?, options)
    }
}

pub fn read_from(source: impl Read, options: &Options) -> Result<Trace, TraceError> {
    let dates = dates::Dates::new(options.timezone.as_deref(), options.date_order)?;
    let mut text = input::open(source)?;
    let mut head = detect::read_head(&mut text)?;
    let text = input::CarriageReturns { inner: text, enabled: !head.contains(&b'\n') };
    if text.enabled {
        input::end_lines(&mut head);
    }
    let found = detect::detect(&head, options.columns.as_deref())?;
    let body = BufReader::with_capacity(input::BUFFER_BYTES, head[found.offset..].chain(text));
    let before = found.lines_before;
    let mut records = Records::new(dates);
    let format = match found.layout {
        Layout::Swf => return swf::read(Lines::new(body, before)),
        Layout::Json => json::read(body, &mut records).map(|()| Format::SacctJson),
        Layout::Jobcomp => jobcomp::read(Lines::new(body, before), &mut records).map(|()| Format::Jobcomp),
        Layout::Delimited { header, dialect } => {
            table::read_delimited(body, before, &header, dialect, &mut records)
                .map(|()| Format::SacctDelimited)
        }
        Layout::FixedWidth { header, spans } => {
            table::read_fixed_width(Lines::new(body, before), &header, &spans, &mut records)
                .map(|()| Format::SacctFixedWidth)
        }
    }?;
    records.finish(format)
}
