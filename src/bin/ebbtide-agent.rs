//! The `ebbtide-agent` command.

fn main() -> std::process::ExitCode {
    ebbtide::cli::agent_main()
}
