//! What kind of place an IP address is.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

use crate::Error;

/// Instance metadata services outside the link-local ranges: Alibaba, Azure and Oracle.
const METADATA_V4: [Ipv4Addr; 3] = [
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
    Ipv4Addr::new(192, 0, 0, 192),
];

/// Documentation ranges count as public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressClass {
    Public,
    Private,
    Loopback,
    LinkLocal,
    Metadata,
    Multicast,
    Reserved,
}

impl AddressClass {
    /// An IPv6 address that carries an IPv4 address takes that address's class.
    pub fn of(address: IpAddr) -> AddressClass {
        match address.to_canonical() {
            IpAddr::V4(v4) => Self::of_v4(v4),
            IpAddr::V6(v6) => Self::of_v6(v6),
        }
    }

    /// Whether any rule can make such an address reachable.
    pub fn is_routable(self) -> bool {
        matches!(self, Self::Public | Self::Private)
    }

    fn of_v4(address: Ipv4Addr) -> AddressClass {
        match address.octets() {
            _ if METADATA_V4.contains(&address) => Self::Metadata,
            [127, ..] => Self::Loopback,
            [169, 254, ..] => Self::LinkLocal,
            [224..=239, ..] => Self::Multicast,
            [0 | 240..=255, ..] | [192, 0, 0, _] => Self::Reserved,
            [100, 64..=127, ..] | [198, 18 | 19, ..] => Self::Private,
            _ if address.is_private() => Self::Private,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> AddressClass {
        let carried = |high: u16, low: u16| {
            Self::of_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        };
        match address.segments() {
            _ if address.is_loopback() => Self::Loopback,
            // NAT64, then 6to4.
            [0x64, 0xff9b, .., high, low] | [0x2002, high, low, ..] => carried(high, low),
            // Teredo.
            [0x2001, 0, ..] => Self::Reserved,
            // The services of AWS, Google Cloud and Oracle.
            [0xfd00, 0xec2, ..]
            | [0xfd20, 0xce, .., 0x254]
            | [0xfd00, 0xc1, .., 0xa9fe, 0xa9fe] => Self::Metadata,
            [0xfe80..=0xfebf, ..] => Self::LinkLocal,
            [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Self::Private,
            [0xff00..=0xffff, ..] => Self::Multicast,
            [0x2000..=0x3fff, ..] => Self::Public,
            _ => Self::Reserved,
        }
    }
}

impl fmt::Display for AddressClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Public => "public",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link-local",
            Self::Metadata => "cloud metadata",
            Self::Multicast => "multicast",
            Self::Reserved => "reserved",
        })
    }
}

/// A CIDR range, or a single address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange(IpNet);

impl AddressRange {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for AddressRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<AddressRange, Error> {
        let single = |_| text.parse::<IpAddr>().map(IpNet::from);
        let range = text.parse::<IpNet>().or_else(single);
        range.map(AddressRange).map_err(|_| Error::Range(text.into()))
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
