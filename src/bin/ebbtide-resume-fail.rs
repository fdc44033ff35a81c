//! Slurm's `ResumeFailProgram`.

fn main() -> std::process::ExitCode {
    ebbtide::hooks::forward(ebbtide::hooks::Hook::ResumeFail)
}
