//! Slurm's `PrologSlurmctld`.

fn main() -> std::process::ExitCode {
    ebbtide::hooks::prolog()
}
