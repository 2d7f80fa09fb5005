//! `rdma_getaddrinfo`: libc's look-up, with the answer in the connection manager's terms.

use std::ffi::c_char;
use std::net::SocketAddr;
use std::ptr;

use libc::sockaddr;
use nicless_core::refuse;
use nicless_verbs_sys::*;

use super::socket_address;
use crate::allocator::visible::in_malloc;
use crate::argument::Ptr;
use crate::boundary::{Result, control};
use crate::deferral::with_handlers;

/// The first address that libc finds, or its `EAI_` code.
fn look_up(node: *const c_char, service: *const c_char, hints: &rdma_addrinfo) -> std::result::Result<SocketAddr, i32> {
    let with = |flag, value| if hints.ai_flags & flag == 0 { 0 } else { value };
    let mut found = ptr::null_mut();
    // SAFETY: all zeros is a valid `addrinfo`; the strings are the caller's; a successful look-up
    // has at least one answer, which is read before it is freed.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: with(RAI_PASSIVE, libc::AI_PASSIVE) | with(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            // RAI_FAMILY only asks for an answer in AF_IB, which libc then refuses. Other families always count.
            ai_family: if hints.ai_family == libc::AF_IB { with(RAI_FAMILY, libc::AF_IB) } else { hints.ai_family },
            ai_socktype: if hints.ai_port_space == RDMA_PS_UDP { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
            ..std::mem::zeroed()
        };
        match with_handlers(|| libc::getaddrinfo(node, service, &raw const wanted, &raw mut found)) {
            0 => {}
            code => return Err(code),
        }
        let address = socket_address::required("the address", Ptr::from_member((*found).ai_addr));
        libc::freeaddrinfo(found);
        address.map_err(|_| libc::EAI_FAMILY)
    }
}

fn hinted(name: &str, address: *mut sockaddr, length: u32) -> Result<Option<SocketAddr>> {
    // SAFETY: a member with a length is in use.
    if length == 0 { Ok(None) } else { socket_address::optional(name, unsafe { Ptr::from_member(address) }) }
}

/// The port space and the type of queue pair each follow from the other.
fn with_defaults(hints: rdma_addrinfo) -> rdma_addrinfo {
    let (ai_port_space, ai_qp_type) = match (hints.ai_port_space, hints.ai_qp_type) {
        (0, IBV_QPT_UD) | (RDMA_PS_UDP, 0) => (RDMA_PS_UDP, IBV_QPT_UD),
        (RDMA_PS_IPOIB, 0) => (RDMA_PS_IPOIB, IBV_QPT_UD),
        (0, 0) => (RDMA_PS_TCP, IBV_QPT_RC),
        (0, qp_type) => (RDMA_PS_TCP, qp_type),
        (space, 0) => (space, IBV_QPT_RC),
        both => both,
    };
    rdma_addrinfo { ai_port_space, ai_qp_type, ..hints }
}

fn answer(hints: &rdma_addrinfo, source: Option<SocketAddr>, peer: Option<SocketAddr>) -> Result<*mut rdma_addrinfo> {
    let ((source, ai_src_len), (peer, ai_dst_len)) = (socket_address::to_c(source), socket_address::to_c(peer));
    let families = [peer.ss_family, source.ss_family].map(i32::from);
    let ai_family = families.into_iter().find(|&family| family != 0).unwrap_or(hints.ai_family);
    let rdma_addrinfo { ai_flags, ai_qp_type, ai_port_space, .. } = *hints;
    let public =
        rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ai_src_len, ai_dst_len, ..Default::default() };
    let answer = in_malloc(public)?;
    let if_any =
        |length, address| if length == 0 { Ok(ptr::null_mut()) } else { in_malloc(address).map(<*mut _>::cast) };
    // SAFETY: the answer is new, and whole at each step.
    unsafe {
        (*answer).ai_src_addr = if_any(ai_src_len, source).inspect_err(|_| free(answer))?;
        (*answer).ai_dst_addr = if_any(ai_dst_len, peer).inspect_err(|_| free(answer))?;
    }
    Ok(answer)
}

pub extern "C" fn get(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: Ptr<*mut rdma_addrinfo>,
) -> i32 {
    let outcome = control("rdma_getaddrinfo", || {
        let (out, is_named) = (out.required("res")?, !node.is_null() || !service.is_null());
        if !is_named && hints.is_none() {
            refuse!(Invalid, "node, service and hints are all NULL");
        }
        let hints = with_defaults(hints.copied().unwrap_or_default());
        let mut source = hinted("ai_src_addr", hints.ai_src_addr, hints.ai_src_len)?;
        let mut peer = hinted("ai_dst_addr", hints.ai_dst_addr, hints.ai_dst_len)?;
        match is_named.then(|| look_up(node, service, &hints)).transpose() {
            Ok(found) if hints.ai_flags & RAI_PASSIVE != 0 => source = found.or(source),
            Ok(found) => peer = found.or(peer),
            Err(code) => return Ok(code),
        }
        out.store(answer(&hints, source, peer)?);
        Ok(0)
    });
    outcome.unwrap_or(-1)
}

/// Each part is a block of `malloc`'s, as in librdmacm: libfabric frees answers of its own making here.
///
/// # Safety
/// The list is such a one, and is not used again.
pub unsafe extern "C" fn free(mut list: *mut rdma_addrinfo) {
    // SAFETY: as the caller promises.
    unsafe {
        while let Some(&it) = list.as_ref() {
            let addresses = [it.ai_src_addr, it.ai_dst_addr].map(<*mut _>::cast);
            let names = [it.ai_src_canonname, it.ai_dst_canonname].map(<*mut _>::cast);
            let rest = [it.ai_route.cast(), it.ai_connect.cast(), list.cast()];
            addresses.into_iter().chain(names).chain(rest).for_each(|block| libc::free(block));
            list = it.ai_next.cast();
        }
    }
}
