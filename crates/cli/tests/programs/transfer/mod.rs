//! `nicless send` and `nicless receive`, run by an unprivileged user.

mod existing;
mod network;
mod paths;
mod pipeline;
mod proxy;
mod resume;
mod scene;
mod sources;
mod trees;
