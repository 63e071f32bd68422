fn main() -> std::process::ExitCode {
    awf::main()
}
