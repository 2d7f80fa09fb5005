//! Socket addresses, to and from their C form.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use libc::{AF_INET, AF_INET6, AF_UNSPEC, in_addr, in6_addr, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use nicless_core::{Refusal, RefusalKind, refuse};

use crate::argument::Ptr;
use crate::boundary::Result;

/// `None` for NULL, and for an address that the program has left zeroed.
pub fn optional(name: &str, address: Ptr<sockaddr>) -> Result<Option<SocketAddr>> {
    let address = address.raw();
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: `Ptr`'s promise; a socket address is as long as its family says.
    unsafe {
        Ok(Some(match address.cast::<u16>().read_unaligned().into() {
            AF_UNSPEC => return Ok(None),
            AF_INET => {
                let sockaddr_in { sin_addr, sin_port, .. } = address.cast::<sockaddr_in>().read_unaligned();
                SocketAddrV4::new(Ipv4Addr::from(sin_addr.s_addr.to_ne_bytes()), u16::from_be(sin_port)).into()
            }
            AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port), 0, v6.sin6_scope_id).into()
            }
            family => {
                let reason = format_args!("{name} has the address family {family}; use AF_INET or AF_INET6");
                let errno = if family == libc::AF_IB { libc::EAFNOSUPPORT } else { libc::EINVAL };
                return Err(Refusal::new(RefusalKind::System(errno), reason));
            }
        }))
    }
}

pub fn required(name: &str, address: Ptr<sockaddr>) -> Result<SocketAddr> {
    match optional(name, address)? {
        Some(address) => Ok(address),
        None => refuse!(Invalid, "{name} is NULL, or has no address family"),
    }
}

/// The address and its length; zeros for `None`.
pub fn to_c(address: Option<SocketAddr>) -> (sockaddr_storage, u32) {
    fn stored<T>(address: T) -> (sockaddr_storage, u32) {
        // SAFETY: all zeros is a valid storage, which is large and aligned enough for any address.
        unsafe {
            let mut storage: sockaddr_storage = std::mem::zeroed();
            (&raw mut storage).cast::<T>().write(address);
            (storage, size_of::<T>() as u32)
        }
    }
    match address {
        None => stored(()),
        Some(SocketAddr::V4(v4)) => stored(sockaddr_in {
            sin_family: AF_INET as u16,
            sin_port: v4.port().to_be(),
            sin_addr: in_addr { s_addr: u32::from_ne_bytes(v4.ip().octets()) },
            sin_zero: [0; 8],
        }),
        Some(SocketAddr::V6(v6)) => stored(sockaddr_in6 {
            sin6_family: AF_INET6 as u16,
            sin6_port: v6.port().to_be(),
            sin6_flowinfo: 0,
            sin6_addr: in6_addr { s6_addr: v6.ip().octets() },
            sin6_scope_id: v6.scope_id(),
        }),
    }
}

/// The port in network order, or 0.
pub fn port_of(mut storage: sockaddr_storage) -> u16 {
    // SAFETY: the storage holds any address, and outlives the pointer.
    let address = optional("the address", unsafe { Ptr::from_member((&raw mut storage).cast()) });
    address.ok().flatten().map_or(0, |address| address.port().to_be())
}
