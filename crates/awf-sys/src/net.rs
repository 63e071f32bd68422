//! Interfaces, addresses and sockets in this process's network namespace.

use crate::{Context, Ids, Result, checked};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// A network interface, or with a name such as `lo:1` one more address of one.
pub struct Interface<'a> {
    name: &'a str,
    socket: OwnedFd,
}

impl<'a> Interface<'a> {
    pub fn named(name: &'a str) -> Result<Self> {
        let (inet, datagrams) = (AddressFamily::INET, SocketType::DGRAM);
        let socket = rustix::net::socket_with(inet, datagrams, SocketFlags::CLOEXEC, None);
        Ok(Self { name, socket: socket.to("open a control socket")? })
    }

    /// Creates a TAP device that `owner` can attach to without privilege.
    pub fn create_tap(name: &'a str, owner: Ids) -> Result<Self> {
        let tap = Self::named(name)?;
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        let tun = tun.to("open /dev/net/tun")?;
        let flags = short(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR);
        tap.request(&tun, libc::TUNSETIFF, libc::__c_anonymous_ifr_ifru { ifru_flags: flags })?;
        for (request, value) in [(libc::TUNSETOWNER, owner.uid), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both requests take their argument by value.
            checked(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
                .to(format_args!("configure {name}"))?;
        }
        Ok(tap)
    }

    /// On a loopback interface, the whole subnet becomes local.
    pub fn set_address(&self, address: Ipv4Addr, prefix: u8) -> Result<()> {
        let mask = Ipv4Addr::from_bits(u32::MAX.unbounded_shl(32 - u32::from(prefix)));
        for (request, value) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, mask)] {
            let ifru_addr = socket_address(value);
            self.request(&self.socket, request, libc::__c_anonymous_ifr_ifru { ifru_addr })?;
        }
        Ok(())
    }

    pub fn bring_up(&self) -> Result<()> {
        let value = libc::__c_anonymous_ifr_ifru { ifru_flags: short(libc::IFF_UP) };
        self.request(&self.socket, libc::SIOCSIFFLAGS, value)
    }

    pub fn route_everything_via(&self, gateway: Ipv4Addr) -> Result<()> {
        // SAFETY: zeroes are valid for this structure of integers and pointers, and the kernel
        // only reads it.
        checked(unsafe {
            let mut route: libc::rtentry = std::mem::zeroed();
            route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
            route.rt_genmask = route.rt_dst;
            route.rt_gateway = socket_address(gateway);
            route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &raw const route)
        })
        .map(drop)
        .to("add the default route")
    }

    fn request(
        &self,
        fd: impl AsFd,
        request: libc::Ioctl,
        ifr_ifru: libc::__c_anonymous_ifr_ifru,
    ) -> Result<()> {
        let mut argument = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
        for (to, from) in argument.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(self.name.bytes())
        {
            *to = libc::c_char::from_ne_bytes([from]);
        }
        // SAFETY: every request made here takes one `ifreq`.
        checked(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, &raw mut argument) })
            .map(drop)
            .to(format_args!("configure {}", self.name))
    }
}

fn short(flags: i32) -> libc::c_short {
    flags.try_into().expect("interface flags have 16 bits")
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|b| libc::c_char::from_ne_bytes([b])));
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}

/// From inside a virtual machine, connects to a vsock port of its host.
pub fn connect_to_host(port: u32) -> Result<OwnedFd> {
    let connect = || -> io::Result<OwnedFd> {
        let (vsock, stream) = (AddressFamily::VSOCK, SocketType::STREAM);
        let socket = rustix::net::socket_with(vsock, stream, SocketFlags::CLOEXEC, None)?;
        let address = libc::sockaddr_vm {
            svm_family: vsock.as_raw(),
            svm_reserved1: 0,
            svm_port: port,
            svm_cid: libc::VMADDR_CID_HOST,
            svm_zero: [0; 4],
        };
        let length = size_of_val(&address).try_into().expect("an address is short");
        // SAFETY: the kernel reads `length` bytes of `address`.
        checked(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
        Ok(socket)
    };
    connect().to(format_args!("connect to vsock port {port} of the host"))
}
