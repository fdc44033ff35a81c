//! Slurm's `SuspendProgram`.

fn main() -> std::process::ExitCode {
    ebbtide::hooks::forward(ebbtide::hooks::Hook::Suspend)
}
