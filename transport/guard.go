package transport

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/muster/muster/internal/security/certs"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

const nonceBytes = 32

// Guard is how members authenticate each other. Whoever passes it can write the log, and so is beyond all access
// control. The zero Guard believes every greeting.
type Guard struct {
	// TLS, if set, is spoken on every connection, whatever the scheme of a peer's URL.
	TLS *certs.Server
	// AnyHost admits every certificate of the CA. Otherwise a caller's must be valid for a member's host, or have a
	// name that TLS allows: the same CA may well sign for clients.
	AnyHost bool
	// Secrets, if set, must be proved by both ends. A caller proves the first,
	// and any is accepted, so they can be changed one member at a time.
	Secrets *certs.Secrets
}

// Authenticates reports whether a caller needs something that only members have.
func (g Guard) Authenticates() bool {
	return g.Secrets != nil || g.TLS.NamesCallers() || g.checksHosts()
}

func (g Guard) checksHosts() bool {
	return g.TLS.VerifiesCallers() && !g.TLS.NamesCallers() && !g.AnyHost
}

func (g Guard) listen(listener net.Listener) net.Listener {
	if g.TLS == nil {
		return listener
	}
	return g.TLS.Listen(listener, func(plain net.Conn) {
		const advice = "that member speaks only TLS to its peers; give this one https:// peer URLs and a certificate"
		_ = newFramedConn(plain).send(&peerpb.Message{Error: advice})
	})
}

// greet is the caller's half: it returns once the peer has accepted it.
func (g Guard) greet(ctx context.Context, raw net.Conn, addr string, hello greeting.Hello) (_ *framedConn, err error) {
	conn, proof := newFramedConn(raw), transcript{hello: hello}
	defer func() {
		if err != nil {
			_ = conn.Close() // or TLS would go on watching its certificate
		}
	}()
	if g.TLS != nil {
		secured, err := g.TLS.Client().Handshake(ctx, raw, addr)
		if err != nil {
			return nil, err
		}
		conn, proof.tls = newFramedConn(secured), new(secured.ConnectionState())
	}
	if err := hello.Write(conn); err != nil {
		return nil, err
	}
	answer, err := receiveAnswer(conn)
	switch secrets := g.Secrets.Get(); {
	case err != nil:
		return nil, g.unproven(err)
	case secrets == nil && answer.GetChallenge() == nil:
		return conn, nil
	case secrets == nil:
		return nil, certs.Refusal("that member asks for the cluster's secret; give this one --peer-secret-file")
	case len(answer.GetChallenge()) != nonceBytes:
		return nil, certs.Refusal("that member does not prove the cluster's secret; give it --peer-secret-file")
	default:
		proof.challenge, proof.nonce = answer.GetChallenge(), nonce()
		if _, err := conn.Write(slices.Concat(proof.nonce, proof.sum(secrets[0], "caller"))); err != nil {
			return nil, err
		}
		if answer, err = receiveAnswer(conn); !hmac.Equal(answer.GetProof(), proof.sum(secrets[0], "member")) {
			err = g.unproven(cmp.Or[error](err, errNoProof))
		}
		return conn, err
	}
}

const errNoProof = certs.Refusal("whatever answers there does not know the cluster's secret")

// unproven replaces a permanent refusal that came without a proof. Whoever holds the port of
// a member that is down must not be able to stop the others.
func (g Guard) unproven(err error) error {
	if g.Secrets != nil && !g.checksHosts() && (errors.Is(err, ErrOtherDataDir) || errors.Is(err, ErrRemoved)) {
		return errNoProof
	}
	return err
}

func receiveAnswer(conn *framedConn) (*peerpb.Message, error) {
	answer, err := conn.receive()
	if err == nil && answer.GetError() != "" {
		err = certs.Refusal(answer.GetError())
	}
	return answer, certs.Explain(err)
}

// admit is the answering half. It returns the message that accepts the caller, and words its
// errors for the caller. It reads only fixed sizes, since anyone may be calling.
func (g Guard) admit(conn *framedConn, hello greeting.Hello, memberAddrs func() []string) (*peerpb.Message, error) {
	proof := transcript{hello: hello, challenge: nonce()}
	if caller := certs.CallerAt(conn.LocalAddr()); caller != nil {
		proof.tls = &caller.State
		if cert := caller.Certificate; g.checksHosts() && !validForAny(cert, memberAddrs()) {
			return nil, fmt.Errorf("the certificate of %q is for %q, and no member has a peer URL there; "+
				"see --peer-cert-allowed-cn", cert.Subject.CommonName, certs.Hosts(cert))
		}
	}
	if g.Secrets == nil {
		return &peerpb.Message{}, nil
	}
	if err := conn.send(&peerpb.Message{Body: &peerpb.Message_Challenge{Challenge: proof.challenge}}); err != nil {
		return nil, err
	}
	response := make([]byte, nonceBytes+sha256.Size)
	if _, err := io.ReadFull(conn.in, response); err != nil {
		return nil, fmt.Errorf("the caller did not prove the cluster's secret: %w", err)
	}
	proof.nonce = response[:nonceBytes]
	for _, secret := range g.Secrets.Get() {
		if hmac.Equal(response[nonceBytes:], proof.sum(secret, "caller")) {
			return &peerpb.Message{Body: &peerpb.Message_Proof{Proof: proof.sum(secret, "member")}}, nil
		}
	}
	return nil, errors.New("the first secret in the caller's --peer-secret-file is not in this member's")
}

// transcript is what a proof covers. Each end's nonce keeps a proof from being
// used again, and TLS's keys keep it from being passed on by a man in the middle.
type transcript struct {
	hello            greeting.Hello
	challenge, nonce []byte
	tls              *tls.ConnectionState
}

func (t transcript) sum(secret []byte, role string) []byte {
	mac := hmac.New(sha256.New, secret)
	_ = t.hello.Write(mac) // a hash takes every write
	mac.Write(slices.Concat([]byte(role), t.challenge, t.nonce))
	if t.tls != nil {
		keys, err := t.tls.ExportKeyingMaterial("EXPORTER-muster-peer", nil, sha256.Size)
		if err != nil {
			return nonce() // a TLS too old to bind to: match nothing
		}
		mac.Write(keys)
	}
	return mac.Sum(nil)
}

func nonce() []byte {
	drawn := make([]byte, nonceBytes)
	_, _ = rand.Read(drawn) // it never fails
	return drawn
}

// readGreeting answers a caller that begins with TLS in the clear, so that it can name the mistake.
func readGreeting(raw net.Conn) (greeting.Hello, error) {
	first := make([]byte, 1)
	if _, err := io.ReadFull(raw, first); err != nil {
		return greeting.Hello{}, err
	}
	if first[0] == certs.HandshakeByte {
		defer certs.Linger(raw)
		err := errors.New("the caller speaks TLS, and this member's peer URLs are http://")
		return greeting.Hello{}, errors.Join(err, newFramedConn(raw).send(&peerpb.Message{Error: err.Error()}))
	}
	return greeting.Read(certs.Replay(first, raw))
}

func validForAny(cert *x509.Certificate, addrs []string) bool {
	hosts := make([]string, len(addrs))
	for i, addr := range addrs {
		hosts[i], _, _ = net.SplitHostPort(addr)
	}
	return certs.ValidForAny(cert, hosts)
}
