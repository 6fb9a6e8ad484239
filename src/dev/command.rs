//! An agent's command, in a process group of its own so that its children stop with it.

use std::{
    io::{BufRead, BufReader, PipeReader, Read},
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    time::{sleep, timeout},
};

use super::output::say;

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// How long an ended command's last output may take to be shown. A child may hold the pipe open.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A longer line is shown in pieces.
const LONGEST_LINE: u64 = 64 * 1024;

/// Dropping it kills the group.
pub struct Running {
    child: Child,
    /// `None` once the group is known to be empty, after which its id may be given out again.
    group: Option<Pid>,
    output_shown: oneshot::Receiver<()>,
}

impl Running {
    /// Each line of the command's output is shown after `label`.
    pub fn start<'a>(
        label: String,
        script: &str,
        folder: &Path,
        variables: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> anyhow::Result<Self> {
        let (output, pipe) = std::io::pipe()?;
        let child = Command::new("/bin/sh")
            .args(["-c", script])
            .current_dir(folder)
            // Python holds its output back when that is a pipe.
            .env("PYTHONUNBUFFERED", "1")
            .envs(variables)
            .stdin(Stdio::null())
            .stdout(pipe.try_clone()?)
            .stderr(pipe)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start the command of {label}"))?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let (shown, output_shown) = oneshot::channel();
        // A thread, so that a terminal that stops reading holds up this command and no call.
        std::thread::spawn(move || {
            show(&label, output);
            shown.send(())
        });
        Ok(Self { child, group, output_shown })
    }

    pub async fn exited(&mut self) -> std::io::Result<ExitStatus> {
        let status = self.child.wait().await?;
        if !self.output_shown.is_terminated() {
            timeout(LAST_WORDS, &mut self.output_shown).await.ok();
        }
        self.forget_empty_group();
        Ok(status)
    }

    /// Asks the group to end, and kills what is left after [`GRACE`].
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        let ended = async {
            while self.exited().await.is_ok() && self.group.is_some() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(GRACE, ended).await.ok();
        self.signal(Signal::KILL);
        self.group = None;
    }

    fn forget_empty_group(&mut self) {
        self.group = self.group.filter(|group| test_kill_process_group(*group).is_ok());
    }

    fn signal(&self, signal: Signal) {
        if let Some(group) = self.group {
            kill_process_group(group, signal).ok();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

fn show(label: &str, output: PipeReader) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = output.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
        say(format_args!("{label} | {}", String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}
