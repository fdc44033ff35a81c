//! What the policy says of the site's own nodes and partitions.

use std::path::PathBuf;

use super::keys::Slurm;
use super::table::Table;

/// Each of Slurm's power-saving programs: its key in slurm.conf, our hook, and the key in `[slurm]` for the site's own.
pub(crate) const POWER_PROGRAMS: [(&str, &str, &str); 3] = [
    ("ResumeProgram", "ebbtide-resume", Slurm::site_resume.name),
    ("SuspendProgram", "ebbtide-suspend", Slurm::site_suspend.name),
    ("ResumeFailProgram", "ebbtide-resume-fail", Slurm::site_resume_fail.name),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteSettings {
    /// The site's own programs, in the order of [`POWER_PROGRAMS`].
    pub programs: [Option<PathBuf>; 3],
    /// The policy has no `[partition.NAME]`, so it does not ask to have the default partition.
    pub keeps_default_partition: bool,
}

/// A hook that ran itself as the site's program would never end.
pub(crate) fn is_our_hook(path: &str) -> bool {
    POWER_PROGRAMS.iter().any(|(_, hook, _)| path.rsplit('/').next() == Some(hook))
}

pub(super) fn read(slurm: &mut Table<'_, Slurm>, has_partitions: bool) -> SiteSettings {
    let keys = [Slurm::site_resume, Slurm::site_suspend, Slurm::site_resume_fail];
    let programs = std::array::from_fn(|at| {
        let ((setting, ..), value) = (POWER_PROGRAMS[at], slurm.get(keys[at])?);
        if value.as_text().is_some_and(is_our_hook) {
            value.error("names one of ebbtide's hooks", format!("give the {setting} that you had before"));
        }
        value.read()
    });
    SiteSettings { programs, keeps_default_partition: !has_partitions }
}
