//! The receiving end, from the ticket to the verdict.

mod commit;
mod dial;
mod frame;
mod journal;
mod link;
mod plan;
mod route;
mod state;
mod stream;
mod survey;
mod target;
mod worker;

use std::num::NonZero;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Once, mpsc};
use std::thread;
use std::time::Duration;

use nicless::Capability;
use rustix::fs::{Mode, OFlags};

use self::dial::Dialler;
use self::frame::Frame;
use self::journal::Journal;
pub use self::journal::parse as parse_journal;
use self::plan::Plan;
use self::route::Route;
use self::state::State;
use self::stream::Stream;
use self::survey::Step;
use self::target::Target;
use self::worker::Worker;
use crate::error::{Context, fail};
use crate::listing::Listing;
use crate::platform::{Medium, PASS_THROUGH, descriptor_limit};
use crate::wire::message::{BLOCK, MAX_PIECES};
use crate::{Address, Error, Notify, Ticket, Verdict, Via};

/// Verified blocks that may wait for the disk.
const COMMIT_BACKLOG: usize = 256;
/// Enough for one stream, its RDMA device and its share of the rest.
const DESCRIPTORS_PER_STREAM: usize = 24;

#[derive(Clone, Debug, Default)]
pub struct ReceiveOptions {
    /// Made if it is missing.
    pub to: PathBuf,
    /// `None` takes the best path, and the next if that fails.
    pub via: Option<Via>,
    /// Instead of the ticket's addresses.
    pub connect: Vec<Address>,
    pub overwrite: bool,
    /// By default it follows from the path and the processors.
    pub streams: Option<NonZero<usize>>,
    /// What to leave unused of an RDMA device.
    pub without: Vec<Capability>,
    pub patience: Patience,
}

#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// A connection on which nothing moves for this long is replaced.
    pub stall: Duration,
    /// How long to look for the sender at first, and later to go on while connections are refused.
    pub refusal: Duration,
    /// How long to go on without progress, whatever the cause.
    pub silence: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { stall: Duration::from_secs(5), refusal: Duration::from_secs(12), silence: Duration::from_secs(45) }
    }
}

/// Counts that another thread may watch.
#[derive(Debug, Default)]
pub struct Progress {
    total: AtomicU64,
    done: AtomicU64,
    received: AtomicU64,
    files_received: AtomicU64,
    kept: AtomicU64,
    failed: AtomicU64,
    skipped: AtomicU64,
}

impl Progress {
    /// The bytes that have been fetched or compared, and how many there are to do.
    pub fn bytes(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    fn verdict(&self) -> Verdict {
        Verdict { failed: self.failed.load(Relaxed), kept: self.kept.load(Relaxed) }
    }
}

/// What a receiver has done. What it never learnt is `None` or 0.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The last path that worked, and why it was taken.
    pub via: Option<Via>,
    pub reason: Option<String>,
    pub encrypted: Option<bool>,
    /// The files on offer, and their data; holes do not count.
    pub files: u64,
    pub bytes: u64,
    /// The files that this run gave their names, and the file data that it fetched.
    pub files_received: u64,
    pub bytes_received: u64,
    /// Devices, pipes and sockets.
    pub skipped: u64,
    pub reconnections: u64,
    pub verdict: Verdict,
    /// What stopped it before it had dealt with every entry.
    pub error: Option<Error>,
}

/// Fetches the files of a ticket.
pub fn receive(ticket: &Ticket, options: &ReceiveOptions, progress: &Progress, notify: Notify<'_>) -> Summary {
    let port = ticket.addresses[0].port();
    let given: Vec<_> = options.connect.iter().map(|address| address.or_port(port)).collect();
    let (dialler, mut summary) = (Dialler::new(ticket), Summary::default());
    let outcome = dialler.find(if given.is_empty() { &ticket.addresses } else { &given }, options.patience);
    let outcome = outcome.and_then(|contact| {
        let route = Route::new(dialler, &contact, options, notify);
        let outcome = run(&route, Stream::new(&route, Some(contact)), progress, notify, &mut summary);
        route.summarise(&mut summary);
        outcome
    });
    Summary {
        files_received: progress.files_received.load(Relaxed),
        bytes_received: progress.received.load(Relaxed),
        skipped: progress.skipped.load(Relaxed),
        verdict: progress.verdict(),
        error: outcome.err(),
        ..summary
    }
}

fn run(
    route: &Route<'_>,
    mut stream: Stream<'_>,
    progress: &Progress,
    notify: Notify<'_>,
    summary: &mut Summary,
) -> Result<(), Error> {
    let mut bytes = Vec::new();
    stream.persist(|| false, |link| link.fetch_listing(&mut bytes, || route.made_progress()))?;
    let listing = Listing::parse(bytes).context("refusing the sender's list of files")?;
    (summary.files, summary.bytes) = listing.totals();

    let ReceiveOptions { to, overwrite, .. } = route.options;
    let trouble = format!("cannot receive into {to:?}");
    std::fs::create_dir_all(to).context(&trouble)?;
    let root =
        rustix::fs::open(to, PASS_THROUGH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).context(&trouble)?;
    let (state, journal) = State::open(root.as_fd(), &listing).context(&trouble)?;
    let target = Target {
        medium: Medium::of(state.folder()),
        root: root.as_fd(),
        listing: &listing,
        state,
        overwrite: *overwrite,
        progress,
        notify,
        attribute_warning: Once::new(),
    };

    let mut has_unfinished_folders = target.state.is_inherited;
    let outcome = fill(&target, journal, route, &mut stream, &mut has_unfinished_folders);
    let is_whole = outcome.is_ok() && progress.failed.load(Relaxed) == 0;
    let is_resumable = !is_whole && (has_unfinished_folders || target.state.has_partial_files());
    if !is_resumable {
        target.state.remove().unwrap_or_else(|error| notify(&error.to_string()));
    }
    match outcome {
        Err(error) if is_resumable || progress.files_received.load(Relaxed) > 0 => {
            fail!("{error}\nWhat has arrived is kept. Receive into the same folder to resume.")
        }
        outcome => outcome?,
    }

    // The files are right whether or not the sender hears of it.
    if let Err(error) = stream.persist(|| false, |link| link.finish(progress.verdict())) {
        notify(&format!("the sender may not know that the transfer is over: {error}"));
    }
    Ok(())
}

/// Deals with every entry. The folders get their modes back also after a failure.
fn fill(
    target: &Target<'_>,
    journal: Option<Journal>,
    route: &Route<'_>,
    stream: &mut Stream<'_>,
    has_unfinished_folders: &mut bool,
) -> Result<(), Error> {
    let mut steps = survey::survey(target)?;
    let frame = Frame::plan(target, &steps, journal)?;
    let fetched = frame.erect(&mut steps).and_then(|()| fetch(target, &steps, route, stream));
    let finished =
        frame.finish(&steps, |index, error| if fetched.is_ok() { target.excuse(index, error) } else { Ok(()) });
    *has_unfinished_folders = finished.is_err();
    fetched.and(finished).and_then(|()| commit::sync_names(target))
}

/// Runs the streams, the first on this thread, and the committer.
fn fetch(target: &Target<'_>, steps: &[Step], route: &Route<'_>, first: &mut Stream<'_>) -> Result<(), Error> {
    let plan = Plan::new(target, steps);
    let work = |stream: &mut Stream<'_>, verified| {
        let mut worker = Worker::new(target, &plan, route, verified);
        stream.persist(|| plan.is_over(), |link| worker.work(link)).unwrap_or_else(|error| plan.abort(error));
    };
    thread::scope(|scope| {
        let (verified, queue) = mpsc::sync_channel(COMMIT_BACKLOG);
        let committer = || commit::serve(target, queue).unwrap_or_else(|error| plan.abort(error));
        thread::Builder::new().spawn_scoped(scope, committer).context("cannot start a thread")?;
        for _ in 1..stream_count(target, route) {
            let verified = verified.clone();
            // Fewer streams do the same work.
            let _ = thread::Builder::new().spawn_scoped(scope, || work(&mut Stream::new(route, None), verified));
        }
        work(first, verified);
        Ok::<_, Error>(())
    })?;
    plan.outcome()
}

fn stream_count(target: &Target<'_>, route: &Route<'_>) -> usize {
    let processors = thread::available_parallelism().map_or(1, NonZero::get);
    let blocks = target.progress.bytes().1 / BLOCK as u64 + u64::from(target.listing.len()) / MAX_PIECES as u64;
    // Several TCP streams also share out a lossy path's slowness.
    let wanted = processors.clamp(if route.via() == Via::Tcp { 4 } else { 2 }, 8);
    let useful = usize::try_from(blocks / 8 + 1).unwrap_or(usize::MAX);
    route.options.streams.map_or(wanted.min(useful).min(descriptor_limit() / DESCRIPTORS_PER_STREAM), NonZero::get)
}
