use super::*;
use crate::message::{FromGuest, ToGuest};
use std::os::unix::net::UnixStream;
use std::thread;

fn connected() -> (Link<ToGuest>, Link<FromGuest>) {
    fn end<M: Message>(socket: UnixStream) -> Link<M> {
        let (link, mut inbound) = Link::<M>::new(socket.try_clone().unwrap(), socket);
        thread::spawn(move || while inbound.receive().is_ok() {});
        link
    }
    let (host, guest) = UnixStream::pair().unwrap();
    (end(host), end(guest))
}

fn verdict_on(frames: &[Frame<'_, FromGuest>]) -> Error {
    let bytes: Vec<u8> = frames.iter().flat_map(|frame| frame.encode().unwrap()).collect();
    Link::<ToGuest>::new(&bytes[..], io::sink()).1.receive().unwrap_err()
}

#[test]
fn a_stalled_stream_does_not_hold_up_another() {
    let (host, guest) = connected();
    let mut rng = fastrand::Rng::with_seed(1);
    let sent: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(3 * WINDOW + 7).collect();
    for stream in [Stream::Stdout, Stream::Stderr] {
        let (mut outgoing, sent) = (guest.outgoing(stream), sent.clone());
        thread::spawn(move || outgoing.write_all(&sent).unwrap());
    }
    for stream in [Stream::Stderr, Stream::Stdout] {
        let mut received = Vec::new();
        host.incoming(stream).read_to_end(&mut received).unwrap();
        assert!(received == sent);
    }
}

#[test]
fn a_reader_that_leaves_breaks_the_writers_pipe() {
    let (host, guest) = connected();
    drop(host.incoming(Stream::Stdout));
    let error = guest.outgoing(Stream::Stdout).write_all(&vec![0; 2 * WINDOW]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_lost_connection_is_not_the_end_of_a_stream() {
    let bytes = Frame::<()>::Data(Stream::Changes, b"half").encode().unwrap();
    let (link, mut inbound) = Link::<ToGuest>::new(&bytes[..], io::sink());
    assert!(matches!(inbound.receive(), Err(Error::Closed)));
    drop(inbound);
    let mut received = Vec::new();
    assert!(link.incoming(Stream::Changes).read_to_end(&mut received).is_err());
    assert_eq!(received, b"half");
}

#[test]
fn a_guest_cannot_outrun_its_window_or_repeat_itself() {
    let chunk = vec![0; CHUNK];
    let data = |count| (0..count).map(|_| Frame::Data(Stream::Stdout, &chunk)).collect::<Vec<_>>();
    assert!(matches!(verdict_on(&data(WINDOW / CHUNK)), Error::Closed));
    for frames in [
        data(WINDOW / CHUNK + 1),
        vec![Frame::Data(Stream::Stdout, b"")],
        vec![Frame::End(Stream::Stdout), Frame::Data(Stream::Stdout, b"late")],
        vec![Frame::End(Stream::Stdout), Frame::End(Stream::Stdout)],
        vec![Frame::Credit(Stream::Stdin, 1)],
    ] {
        assert!(matches!(verdict_on(&frames), Error::Overrun(_)));
    }
    let huge = vec![0; 2 * CHUNK];
    assert!(matches!(verdict_on(&[Frame::Data(Stream::Stdout, &huge)]), Error::Oversized { .. }));
}

#[test]
fn only_our_own_greeting_is_accepted() {
    let mut ours = Vec::new();
    crate::greet(&mut ours).unwrap();
    crate::expect_greeting(&mut &ours[..]).unwrap();
    ours[7] += 1;
    assert!(matches!(crate::expect_greeting(&mut &ours[..]), Err(Error::Version(_))));
    let json = b"\0\0\0\x0d{\"version\":1}";
    assert!(matches!(crate::expect_greeting(&mut &json[..]), Err(Error::Foreign)));
}
