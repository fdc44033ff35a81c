//! The GPUs, as `nvidia-smi` sees them: all present, and none with an error that needs a reset or a repair.

use std::process::Command;
use std::time::{Duration, Instant};

use super::checks::Verdict;
use crate::agent::process::{self, Finished};

const ERRORS: &str = "--query-gpu=pci.bus_id,ecc.errors.uncorrected.volatile.total,retired_pages.pending";
const ERROR_NAMES: [&str; 2] = ["uncorrected ECC errors", "memory pages that await retirement"];
/// GPUs from Ampere on remap rows instead of retiring pages.
const ROWS: &str = "--query-remapped-rows=gpu_bus_id,remapped_rows.pending,remapped_rows.failure";
const ROW_NAMES: [&str; 2] = ["memory rows that await remapping", "memory rows that cannot be remapped"];
/// What a field reads as when all is well, or when the GPU does not have the feature.
const SOUND: [&str; 4] = ["0", "No", "N/A", "Not Supported"];

pub(super) fn check(expected: u32, limit: Duration) -> Verdict {
    let deadline = Instant::now() + limit;
    let ask = |query: &str, limit| {
        let mut command = Command::new("nvidia-smi");
        command.args([query, "--format=csv,noheader"]);
        process::run(command, limit).map_err(|error| format!("nvidia-smi: {error}"))
    };
    let errors = ask(ERRORS, limit)?;
    judge(expected, &errors, &ask(ROWS, deadline.saturating_duration_since(Instant::now()))?)
}

fn judge(expected: u32, errors: &Finished, rows: &Finished) -> Verdict {
    if !errors.status.success() {
        return Err(format!("nvidia-smi: {}", errors.complaint()));
    }
    let found = count_sound(&errors.output, ERROR_NAMES)?;
    if found < expected {
        return Err(format!("{found} of {expected} GPUs are present"));
    }
    // An older driver does not know the query.
    if rows.status.success() { count_sound(&rows.output, ROW_NAMES).map(drop) } else { Ok(()) }
}

/// Lines that are not rows, such as warnings, are passed over.
fn count_sound(output: &str, names: [&str; 2]) -> Result<u32, String> {
    let mut count = 0;
    for line in output.lines() {
        let fields: Vec<&str> = line.split(',').map(|field| field.trim().trim_matches(['[', ']'])).collect();
        let [bus, first, second] = fields[..] else { continue };
        if !bus.contains(':') || bus.contains(' ') {
            continue;
        }
        match [first, second].into_iter().zip(names).find(|(value, _)| !SOUND.contains(value)) {
            Some((value, name)) => return Err(format!("GPU {bus}, {name}: {value}")),
            None => count += 1,
        }
    }
    Ok(count)
}

/// These outputs are written from NVIDIA's manual for `nvidia-smi`. None was taken from a GPU.
#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn finished(code: i32, output: &str) -> Finished {
        Finished { status: ExitStatusExt::from_raw(code << 8), output: output.into() }
    }

    #[test]
    fn missing_and_faulty_gpus_are_named() {
        let two =
            |second: &str| finished(0, &format!("00000000:04:00.0, 0, [N/A]\n00000000:05:00.0, {second}\n"));
        let (sound, unknown) = (|| two("0, No"), || finished(2, "Invalid combination of input arguments."));
        let lost = "Unable to determine the device handle for GPU0000:05:00.0: Unknown Error\n";
        let warned = format!("WARNING: infoROM is corrupted at gpu 0000:04:00.0, a, b\n{}", sound().output);
        let cases = [
            (2, sound(), sound(), None),
            (2, two("[N/A], [Not Supported]"), unknown(), None),
            (2, finished(0, &warned), unknown(), None),
            (3, sound(), sound(), Some("2 of 3 GPUs are present")),
            (1, finished(0, ""), unknown(), Some("0 of 1 GPUs")),
            (2, two("12, No"), sound(), Some("GPU 00000000:05:00.0, uncorrected ECC errors: 12")),
            (2, two("0, Yes"), sound(), Some("await retirement: Yes")),
            (2, two("[GPU requires reset], [N/A]"), sound(), Some("GPU requires reset")),
            (2, sound(), two("0, 1"), Some("cannot be remapped: 1")),
            (2, finished(15, lost), unknown(), Some("Unknown Error (exit status: 15)")),
        ];
        for (expected, errors, rows, words) in cases {
            match (judge(expected, &errors, &rows), words) {
                (Ok(()), None) => {}
                (Err(said), Some(words)) if said.contains(words) => {}
                (verdict, _) => panic!("{verdict:?} for {}", errors.output),
            }
        }
    }
}
