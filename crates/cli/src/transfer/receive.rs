//! `nicless receive`.

use std::ffi::OsString;
use std::io::{BufRead, Read, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use nicless::Capability;
use nicless_transfer::{Address, Patience, Progress, ReceiveOptions, Summary, Ticket, Via};

use super::{FAILURE, MISUSE, count, judge};
use crate::word::Word;

const AFTER_HELP: &str = "\
A file takes its name only when it is verified and synced. After an interruption, receive into the
same folder again, with the same ticket or a new one; only what is missing is fetched.

Exit status: 0 if everything has arrived; 3 if existing files that differ were kept; 1 if anything
else did not arrive; 2 for a wrong command line or a damaged ticket.";

const MAX_TICKET: u64 = 1 << 16;
const BAR: &str = "{wide_bar} {percent:>3}% {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
const BAR_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Receive {
    /// The word that `nicless send` printed, or - to read it from standard input
    ticket: OsString,
    /// The folder to receive into; it is made if need be
    #[arg(long, value_name = "DIR", default_value = ".")]
    to: PathBuf,
    /// The path for the data. auto takes system (real RDMA), else shm on one host, else tcp, and falls back if one fails
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = Word(via_parser()))]
    via: Choice,
    /// Reach the sender here instead of at the ticket's addresses, for NAT and tunnels; may be repeated
    #[arg(long, value_name = "ADDR[:PORT]", value_delimiter = ',')]
    connect: Vec<Address>,
    /// Replace existing files that differ, instead of keeping them
    #[arg(long)]
    overwrite: bool,
    /// On RDMA, disallow READ and use SEND with credits, as on a device that has no READ
    #[arg(long)]
    no_read: bool,
    /// How many connections to use, up to 32 [default: up to 8, by the size and the processors]
    #[arg(long, value_name = "N", value_parser = Word(clap::value_parser!(u8).range(1..=32)))]
    streams: Option<u8>,
    /// Print a summary as JSON on standard output, also after a failure
    #[arg(long)]
    json: bool,
}

/// `None` is `auto`.
#[derive(Clone)]
struct Choice(Option<Via>);

fn via_parser() -> impl TypedValueParser<Value = Choice> {
    PossibleValuesParser::new(["auto"].into_iter().chain(Via::ALL.map(Via::name)))
        .map(|name| Choice(Via::ALL.into_iter().find(|via| via.name() == name)))
}

impl Receive {
    pub fn execute(self) -> ExitCode {
        nicless_transfer::prepare_process();
        if self.ticket != "-" {
            nicless_transfer::hide_argument(self.ticket.as_encoded_bytes());
        }
        let (began, wants_json) = (Instant::now(), self.json);
        let (summary, failure) = match self.ticket_text().parse() {
            Ok(ticket) => (fetch(&ticket, &self.into_options()), FAILURE),
            Err(error) => (Summary { error: Some(error), ..Summary::default() }, MISUSE),
        };
        let seconds = began.elapsed().as_secs_f64();
        let (complaints, status) = match &summary.error {
            Some(error) => (vec![error.to_string()], failure.into()),
            None => {
                say(&account(&summary, seconds));
                judge(summary.verdict)
            }
        };
        complaints.iter().for_each(|complaint| say(complaint));
        if wants_json && let Err(error) = writeln!(std::io::stdout(), "{}", json(&summary, seconds, &complaints)) {
            say(&format!("cannot print the summary: {error}"));
            return FAILURE.into();
        }
        status
    }

    fn ticket_text(&self) -> String {
        if self.ticket != "-" {
            return self.ticket.to_string_lossy().into_owned();
        }
        // Not up to the end, which a pipe from the sender reaches only after the transfer.
        let mut lines = std::io::stdin().lock().take(MAX_TICKET).lines().map_while(Result::ok);
        lines.find(|line| !line.trim().is_empty()).unwrap_or_default()
    }

    fn into_options(self) -> ReceiveOptions {
        ReceiveOptions {
            to: self.to,
            via: self.via.0,
            connect: self.connect,
            overwrite: self.overwrite,
            streams: self.streams.and_then(|streams| NonZero::new(streams.into())),
            without: self.no_read.then_some(Capability::Read).into_iter().collect(),
            patience: Patience::default(),
        }
    }
}

/// Shows a bar meanwhile, if standard error is a terminal.
fn fetch(ticket: &Ticket, options: &ReceiveOptions) -> Summary {
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(BAR).expect("the template is valid"));
    let (progress, (running, ended)) = (Progress::default(), mpsc::channel::<()>());
    let follow = |ended: mpsc::Receiver<()>| {
        while ended.recv_timeout(BAR_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if let (done, total @ 1..) = progress.bytes() {
                bar.set_length(total);
                bar.set_position(done);
            }
        }
    };
    let notify = |line: &str| if bar.length().is_some() { bar.suspend(|| say(line)) } else { say(line) };
    let summary = thread::scope(|scope| {
        let _running = running;
        if !bar.is_hidden() {
            let _ = thread::Builder::new().spawn_scoped(scope, || follow(ended));
        }
        nicless_transfer::receive(ticket, options, &progress, &notify)
    });
    bar.finish_and_clear();
    summary
}

fn account(summary: &Summary, seconds: f64) -> String {
    let (bytes, rate) = (summary.bytes_received, (summary.bytes_received as f64 / seconds) as u64);
    let files = match count(summary.files, "file", "files") {
        all if summary.files_received == summary.files => all,
        all => format!("{} of {all}", summary.files_received),
    };
    let is_whole = summary.files_received < summary.files && summary.verdict == Default::default();
    let rest = if is_whole { "; the others were here already" } else { "" };
    format!("received {files} ({}) in {seconds:.2} s, {}/s{rest}", HumanBytes(bytes), HumanBytes(rate))
}

fn json(summary: &Summary, seconds: f64, complaints: &[String]) -> serde_json::Value {
    serde_json::json!({
        "version": 1,
        "ok": complaints.is_empty(),
        "error": (!complaints.is_empty()).then(|| complaints.join("\n")),
        "via": summary.via.map(Via::name),
        "reason": summary.reason,
        "encrypted": summary.encrypted,
        "files": summary.files,
        "bytes": summary.bytes,
        "files_received": summary.files_received,
        "bytes_received": summary.bytes_received,
        "kept": summary.verdict.kept,
        "failed": summary.verdict.failed,
        "skipped": summary.skipped,
        "reconnections": summary.reconnections,
        "seconds": seconds,
    })
}

fn say(line: &str) {
    super::say("receive", line);
}
