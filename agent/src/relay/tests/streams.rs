//! Bodies, and connections that end.

use super::*;

#[tokio::test]
async fn bodies_and_trailers_stream_both_ways() {
    let rig = Rig::new(false).await;
    let chunked = "Transfer-Encoding: chunked\r\nTrailer: sum\r\n\r\n";
    let (mut client, mut origin) = rig
        .open(&format!("POST / HTTP/1.1\r\nHost: ok.example\r\nTE: trailers\r\n{chunked}"))
        .await;
    origin.pass(&mut client, &format!("HTTP/1.1 200 OK\r\n{chunked}")).await;
    for _ in 0..3 {
        client.pass(&mut origin, "4\r\nping\r\n").await;
        origin.pass(&mut client, "4\r\npong\r\n").await;
    }
    client.pass(&mut origin, "0\r\nsum: 1\r\n\r\n").await;
    origin.pass(&mut client, "0\r\nSum: 2\r\n\r\n").await;
}

#[tokio::test]
async fn a_slow_reader_holds_the_origin_back() {
    let rig = Rig::new(false).await;
    let (_client, mut origin) = rig.open(GET).await;
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n").await;
    let (megabyte, mut sent) = (vec![0; 1 << 20], 0);
    while timeout(Duration::from_millis(300), origin.send(&megabyte)).await.is_ok() {
        sent += 1;
        assert!(sent < 100, "more was taken than the sockets' buffers hold");
    }
}

#[tokio::test]
async fn the_origin_answers_an_expectation() {
    let rig = Rig::new(false).await;
    let head =
        "PUT / HTTP/1.1\r\nHost: ok.example\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
    let (mut client, mut origin) = rig.open(head).await;
    origin.pass(&mut client, "HTTP/1.1 100 Continue\r\n\r\n").await;
    client.pass(&mut origin, "hi").await;
    origin.pass(&mut client, OK).await;

    client.pass(&mut origin, head).await;
    origin.send("HTTP/1.1 413 Too Big\r\nContent-Length: 0\r\n\r\n").await;
    client.expect("HTTP/1.1 413 ").await;
}

#[tokio::test]
async fn a_half_closed_client_gets_its_response_and_an_old_server_its_close() {
    let rig = Rig::new(false).await;
    let (mut client, mut origin) = rig.open(GET).await;
    client.0.shutdown().await.unwrap();
    origin.send(OK).await;
    assert_eq!(client.rest().await, OK);

    for length in ["", "Content-Length: 2\r\n"] {
        let (mut client, mut origin) = rig.open(GET).await;
        origin.send(format!("HTTP/1.0 200 OK\r\n{length}\r\nok")).await;
        drop(origin);
        assert!(client.rest().await.ends_with("\r\n\r\nok"));
    }
}

#[tokio::test]
async fn a_cut_response_is_not_made_to_look_whole() {
    let rig = Rig::new(false).await;
    let (mut client, mut origin) = rig.open(GET).await;
    origin
        .pass(&mut client, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n")
        .await;
    drop(origin);
    assert_eq!(client.rest().await, "");
}

#[tokio::test]
async fn an_origin_that_closed_while_idle_is_reached_again() {
    let rig = Rig::new(false).await;
    let (mut client, mut origin) = rig.open(GET).await;
    origin.pass(&mut client, OK).await;
    origin.0.shutdown().await.unwrap();
    assert_eq!(origin.rest().await, "");
    client.send(GET).await;
    rig.accept().await.expect(GET).await;
}

#[tokio::test]
async fn a_retired_relay_finishes_what_it_has_and_takes_no_more() {
    let mut rig = Rig::new(false).await;
    let (mut client, mut origin) = rig.open(GET).await;
    origin.pass(&mut client, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\non").await;

    rig.is_retired.send_replace(true);
    origin.pass(&mut client, "ce").await;
    assert!(TcpStream::connect(rig.relay).await.is_err());

    // Closing it while idle could cross a request, so it ends with the next response.
    client.pass(&mut origin, GET).await;
    origin.send(OK).await;
    assert_eq!(client.rest().await, OK.replace("2\r\n", "2\r\nConnection: close\r\n"));
    drop(client);
    timeout(WAIT, rig.tasks.join_next()).await.unwrap().unwrap().unwrap();
}
