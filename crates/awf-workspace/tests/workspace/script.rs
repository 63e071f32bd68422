//! Random file operations. The end-to-end suite includes this file too.

/// Shell commands over a few names, so that they often collide. Any of them may fail.
pub fn random_script(random: &mut fastrand::Rng, commands: usize) -> String {
    let names = ["a", "b", "c", "'d e'", "$(printf 'f\\377')"];
    let path = |random: &mut fastrand::Rng| {
        let parts: Vec<_> =
            (0..=random.usize(..5) / 2).map(|_| names[random.usize(..names.len())]).collect();
        parts.join("/")
    };
    let mut script = String::from("set +e; exec 2>/dev/null\n");
    for _ in 0..commands {
        let (one, other, number) = (path(random), path(random), random.u32(..1_000_000));
        script += &match random.u8(..14) {
            0 | 1 => format!("echo {number} >{one}"),
            2 => format!("echo {number} >>{one}"),
            3..=5 => format!("mkdir -p {one}"),
            6 => format!("rm -rf {one}"),
            7 | 8 => format!("mv -T {one} {other}"),
            9 => format!("ln -sfT nowhere/./{number}// {one}"),
            10 => format!("chmod 7{}{} {one}", number % 8, number / 8 % 8),
            11 => format!("touch -h -d @{number}.5 {one}"),
            12 => format!("truncate -s {} {one}", number % 20_000),
            _ => format!("rm -rf {one}; cp -aT {other} {one}"),
        };
        script += "\n";
    }
    script + "true"
}
