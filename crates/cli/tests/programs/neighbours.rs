//! Stopped and dead processes on this host.
