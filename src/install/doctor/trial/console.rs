//! What a console says of a boot, and keeping the console of a VM that has failed the trial.

use super::INDENT;
use crate::policy::Policy;
use crate::store::consoles::{Consoles, Saved};
use crate::time::Time;

/// Of a console, searched for the end of the boot.
pub(super) const CONSOLE_LINES: usize = 1000;
const SHOWN_LINES: usize = 15;
const SLURMD_STARTED: [&str; 2] = ["Started slurmd", "Started Slurm node daemon"];
/// Google's guest environment prints this whatever became of the scripts.
const SCRIPTS_ENDED: &str = "Finished running startup scripts";
/// The Toolkit's set-up prints these, and exits with 0 in each case.
const TOOLKIT_REFUSED: [&str; 2] = ["could not find nodeset", "does not start with cluster name"];
const TOOLKIT_ABORTED: &str = "Aborting setup";
const TOOLKIT_DONE: &str = "Done setting up compute";
/// An abort in one of these comes after all that a node needs: `slurmd` is slow, or the VM is no node.
const TOOLKIT_LAST_STEPS: [&str; 2] = ["systemctl restart slurmd", "systemctl status slurmd"];

/// `None` while the boot goes on. The error completes "it was created, but".
pub(super) fn judge(console: &str, is_toolkits: bool) -> Option<Result<(), &'static str>> {
    let has = |text: &str, signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    if has(console, &TOOLKIT_REFUSED) {
        return Some(Err("the Toolkit's set-up refused it, as its pool is no nodeset of that cluster"));
    }
    let has_ended = console.contains(SCRIPTS_ENDED);
    if let Some((_, trace)) = console.split_once(TOOLKIT_ABORTED) {
        return match has(trace, &TOOLKIT_LAST_STEPS) {
            true => Some(Ok(())),
            false => has_ended.then_some(Err("the Toolkit's set-up aborted")),
        };
    }
    // The first sign counts: on a VM that is no node, `slurmd` itself fails later.
    let sign = |line: &str| match line {
        _ if is_script_failure(line) => Some(Err("its start-up script failed")),
        _ => (has(line, &SLURMD_STARTED) || line.contains(TOOLKIT_DONE)).then_some(Ok(())),
    };
    let ending =
        if is_toolkits { Err("its start-up script ended before the Toolkit's set-up did") } else { Ok(()) };
    console.lines().find_map(sign).or(has_ended.then_some(ending))
}

/// Google's guest environment prints such a line when the start-up script fails.
fn is_script_failure(line: &str) -> bool {
    line.contains("startup-script") && line.contains("exit status") && !line.ends_with(" 0")
}

pub(super) fn last_lines(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().map(|line| format!("{INDENT}  {line}")).collect()
}

/// Puts the console where the service keeps those of failed VMs, and returns a line of the finding that says so.
pub(super) fn save(policy: &Policy, vm: &str, zone: &str, console: &str) -> String {
    if console.is_empty() {
        return String::new();
    }
    match Consoles::new(&policy.state_dir).save(vm, &Saved::new(zone.to_owned(), Time::now(), console)) {
        Ok(()) => format!("{INDENT}More of it is saved: sudo ebbtide console --saved {vm}"),
        Err(error) => format!("{INDENT}It could not be saved in {}: {error}", policy.state_dir.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_the_scripts_is_no_sound_boot_if_the_toolkits_set_up_did_not_reach_slurmd() {
        let abort =
            |cause: &str| format!("startup-script: ERROR: Aborting setup...\nstartup-script: {cause}\n");
        let verdict =
            |text: &str, is_toolkits| judge(&format!("{text}{SCRIPTS_ENDED}."), is_toolkits).unwrap().is_ok();
        for is_toolkits in [false, true] {
            assert!(!verdict(&abort("Exception: could not find nodeset a for node t-a-0"), is_toolkits));
            assert!(!verdict(&format!("Started slurmd\n{}", abort("mount /home timed out")), is_toolkits));
            assert!(verdict(&abort("run(\"systemctl restart slurmd\", timeout=30)"), is_toolkits));
            assert!(verdict("INFO: Done setting up compute\n", is_toolkits));
            assert!(!verdict("startup-script failed: exit status 1\n", is_toolkits));
            assert_eq!(verdict("", is_toolkits), !is_toolkits);
            assert_eq!(judge(&abort("Traceback (most recent call last):"), is_toolkits), None);
        }
    }
}
