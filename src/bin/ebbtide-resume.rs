//! Slurm's `ResumeProgram`.

fn main() -> std::process::ExitCode {
    ebbtide::hooks::forward(ebbtide::hooks::Hook::Resume)
}
