//! The lab host: an emulated machine whose processor has virtualisation, so that the real VMMs run
//! on a machine that has no KVM. It sees this machine's files read-only and has no network.

use crate::repository;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

/// What a case printed, as a pass or a failure.
type Verdict = Result<String, String>;
/// The cases under way, or `None` once the lab host has gone.
type Waiting = Option<HashMap<String, mpsc::Sender<Verdict>>>;

pub struct Lab {
    machine: Mutex<Child>,
    waiting: Arc<Mutex<Waiting>>,
    console: PathBuf,
}

impl Lab {
    pub fn boot(stage: &Path, name: &str) -> Self {
        let console = stage.join(format!("{name}-lab.log"));
        let mut command = Command::new("setpriv");
        command.args([
            "--pdeathsig=KILL",
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]);
        command
            .arg(repository().join("crates/awf-testkit/lab/boot"))
            .arg(stage)
            .arg(repository())
            .arg(name);
        let log = File::options().create(true).append(true).open(&console).unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
        // The package that holds the lab's kernel comes over the network, so it is fetched first.
        crate::Run::run(&mut Command::new(
            repository().join("crates/awf-testkit/lab/fetch-kernel"),
        ))
        .ok();

        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let (shared, (give, take)) = (Arc::clone(&waiting), mpsc::channel());
        // The machine dies with the thread that started it, so that is the one that listens to it.
        thread::spawn(move || {
            let mut machine = command.spawn().unwrap();
            let mut lines =
                BufReader::new(machine.stdout.take().unwrap()).lines().map_while(Result::ok);
            lines.next();
            give.send(machine).unwrap();
            for line in lines {
                let (title, verdict): (String, Verdict) = serde_json::from_str(&line).unwrap();
                let waiter: Option<mpsc::Sender<_>> =
                    shared.lock().unwrap().as_mut().unwrap().remove(&title);
                waiter.unwrap().send(verdict).unwrap();
            }
            *shared.lock().unwrap() = None;
        });
        Self { machine: Mutex::new(take.recv().unwrap()), waiting, console }
    }

    pub fn run(&self, title: &str) -> Verdict {
        let (give, take) = mpsc::channel();
        self.waiting.lock().unwrap().as_mut().map(|waiting| waiting.insert(title.to_owned(), give));
        let _ = writeln!(self.machine.lock().unwrap().stdin.as_ref().unwrap(), "{title}");
        let gone =
            || format!("the lab host stopped:\n{}", fs::read_to_string(&self.console).unwrap());
        take.recv().map_err(|_| gone())?
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let machine = self.machine.get_mut().unwrap();
        let _ = machine.kill().and_then(|()| machine.wait());
    }
}

/// Inside the lab host: runs the case named on each line of standard input.
pub fn serve(run: impl Fn(&str) -> Verdict + Sync) {
    println!("ready");
    thread::scope(|scope| {
        for title in std::io::stdin().lines().map_while(Result::ok) {
            let run = &run;
            scope.spawn(move || println!("{}", serde_json::json!([title, run(&title)])));
        }
    });
}
