//! `nicless send`.

use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use indicatif::HumanBytes;
use nicless_transfer::{Address, SendOptions, Sender, TicketPipe, Verdict};

use super::{FAILURE, count, judge};

const AFTER_HELP: &str = "\
The ticket is all that goes to standard output. Whoever has it can fetch the files, with
`nicless receive TICKET`, until one receiver has finished. A receiver that dies may come again.
But if the ticket goes into a pipe, the command fails once the pipe's reader has ended and no
receiver is connected; one that has yet to come has 10 s.

Exit status: 0 once a receiver has confirmed everything; 3 if it kept existing files that differ;
1 if anything else did not arrive; 2 for a wrong command line.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Send {
    /// Files, folders, links and pipes; each arrives under its own last name
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Listen here; all TCP streams use this one port [default: every address, any free port]
    #[arg(long, value_name = "ADDR[:PORT]")]
    listen: Option<Address>,
    /// Put this into the ticket instead of this machine's addresses, for NAT and tunnels; may be repeated
    #[arg(long, value_name = "ADDR[:PORT]", value_delimiter = ',')]
    advertise: Vec<Address>,
    /// Leave the files' data unencrypted, for a trusted fabric; it is still verified, and names stay secret
    #[arg(long)]
    plain: bool,
    /// Wait for a receiver even after the program that reads the ticket has ended, as in `send | xclip`
    #[arg(long)]
    keep_waiting: bool,
}

impl Send {
    pub fn execute(self) -> ExitCode {
        nicless_transfer::prepare_process();
        match self.serve().map(judge) {
            Ok((complaints, status)) => {
                if complaints.is_empty() {
                    say("the receiver has confirmed everything");
                }
                complaints.iter().for_each(|complaint| say(&format!("the receiver has finished, but {complaint}")));
                status
            }
            Err(error) => {
                say(&format!("{error:#}"));
                FAILURE.into()
            }
        }
    }

    fn serve(self) -> anyhow::Result<Verdict> {
        let Self { paths, listen, advertise, plain, keep_waiting } = self;
        let sender = Sender::new(&paths, &SendOptions { listen, advertise, plain }, &say)?;
        let (files, bytes) = sender.totals();
        let (files, bytes, address) = (count(files, "file", "files"), HumanBytes(bytes), sender.local_addr());
        say(&format!("offering {files} ({bytes}) on {address}; run `nicless receive TICKET` at the other end"));
        let line = format!("{}\n", sender.ticket());
        std::io::stdout().write_all(line.as_bytes()).context("cannot print the ticket")?;
        let output = std::io::stdout().as_fd().try_clone_to_owned().ok().filter(|_| !keep_waiting);
        Ok(sender.serve(output.and_then(TicketPipe::new), &say)?)
    }
}

fn say(line: &str) {
    super::say("send", line);
}
