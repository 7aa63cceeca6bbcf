//! The `towline` command.

#[path = "../cli/mod.rs"]
mod cli;

fn main() -> std::process::ExitCode {
    let this_program = std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into());
    cli::main(&[this_program.into()], std::env::args_os().skip(1).collect()).into()
}
