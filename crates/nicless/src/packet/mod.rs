//! Packet queues: variable-length packets to and from another process, or a network interface.
//!
//! ```
//! use std::time::Duration;
//!
//! let ((mut transmitter, _), (_, mut receiver)) = nicless::packet::pair()?;
//! let timeout = Duration::from_secs(10);
//!
//! // Packets are written in place, back to back. A flush shows them all with one doorbell.
//! for number in 0..100 {
//!     transmitter.push(60, timeout)?.fill(number);
//! }
//! transmitter.flush()?;
//!
//! assert_eq!(receiver.receive(timeout)?, [0; 60]);
//! for (packet, number) in receiver.receive_block(timeout)?.zip(1..) {
//!     assert_eq!(packet, [number; 60]);
//! }
//! # Ok::<(), nicless::Error>(())
//! ```
//!
//! Each end is a [`Transmitter`] and a [`Receiver`]. They are independent: move them to two
//! threads, or drop the one that you do not need.
//!
//! | The far end | This end |
//! |---|---|
//! | another process, by name | [`Listener::accept`] in one, and [`connect`] in the other |
//! | another process, by a Unix socket | [`Builder::connect_over`] in both |
//! | another thread | [`pair`] |
//! | a network interface | [`open_interface`], which alone needs privilege |
//!
//! A queue needs no [`Device`](crate::Device), and starts no thread. A timeout of [`Duration::MAX`]
//! waits for ever, and a wait costs no processor time. `docs/packet-queue.md` has the details.

mod error;
mod receiver;
mod setup;
mod transmitter;

#[cfg(doc)]
use std::time::Duration;

pub use receiver::{Block, Receiver};
pub use setup::{Builder, Driver, Listener, connect, open_interface, pair};
pub use transmitter::Transmitter;

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/packet-queue.md")]
struct Guide;
