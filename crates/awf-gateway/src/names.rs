//! The guest's resolver under `--transparent`. It asks no other server.
//!
//! Each allowed name gets an address of its own that leads back to the gateway, so a connection
//! tells its target by where it arrives, whatever protocol it speaks.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use awf_policy::{Host, Target};
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use crate::context::Context;
use crate::logs::journal::Visit;

/// From the block set aside for benchmarking, which no real service uses.
pub(crate) const SYNTHETIC_RANGE: (Ipv4Addr, u8) = (Ipv4Addr::new(198, 18, 0, 0), 18);
const FIRST: u32 = SYNTHETIC_RANGE.0.to_bits() + 1;
const CAPACITY: u32 = (1 << (32 - SYNTHETIC_RANGE.1)) - 2;
const TTL_SECONDS: u32 = 3600;

/// The addresses given out. None is ever given to a second name.
#[derive(Default)]
pub(crate) struct Names(Mutex<(Vec<Host>, HashMap<Host, Ipv4Addr>)>);

impl Names {
    pub fn host_at(&self, address: Ipv4Addr) -> Option<Host> {
        let index = address.to_bits().checked_sub(FIRST)?;
        self.0.lock().0.get(index as usize).cloned()
    }

    fn address_of(&self, host: &Host) -> Option<Ipv4Addr> {
        let (hosts, addresses) = &mut *self.0.lock();
        if let Some(&address) = addresses.get(host) {
            return Some(address);
        }
        let index = u32::try_from(hosts.len()).ok().filter(|&index| index < CAPACITY)?;
        hosts.push(host.clone());
        Some(*addresses.entry(host.clone()).or_insert(Ipv4Addr::from_bits(FIRST + index)))
    }
}

pub(crate) async fn serve(context: Arc<Context>, socket: UdpSocket) {
    let mut query = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query).await
            && let Some(reply) = answer(&context, client, &query[..length])
        {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

fn answer(context: &Context, client: SocketAddr, query: &[u8]) -> Option<Vec<u8>> {
    // The parser reserves room for as many records as the header claims.
    let [_, _, _, _, 0, 1, 0, 0, 0, 0, 0, 0 | 1, ..] = query else {
        return None;
    };
    let query = Packet::parse(query).ok().filter(|q| !q.has_flags(PacketFlag::RESPONSE))?;
    let question = query.questions.first().filter(|_| query.opcode() == OPCODE::StandardQuery)?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let wants_v4 = question.qtype == QTYPE::TYPE(TYPE::A);
    let host = question.qname.to_string().parse::<Host>().ok().filter(|h| h.address().is_none());
    let found = host.ok_or(RCODE::NameError).and_then(|host| {
        if let Some(&(address, _)) = context.layout.services.iter().find(|(_, n)| *n == host) {
            return Ok(address);
        }
        if let Err(denial) = context.policy.check_name(&host) {
            // Clients ask for both families at once, and one line is enough.
            if question.qtype != QTYPE::TYPE(TYPE::AAAA) {
                let target = Target { host, port: 53 };
                context.journal.refuse(&Visit::query(client, &target), &denial.into());
            }
            return Err(RCODE::NameError);
        }
        context.names.address_of(&host).ok_or(RCODE::ServerFailure)
    });
    match found {
        Ok(address) if wants_v4 => {
            let (name, data) = (question.qname.clone(), RData::A(address.into()));
            reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, data));
        }
        Ok(_) => {}
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec_compressed().ok()
}
