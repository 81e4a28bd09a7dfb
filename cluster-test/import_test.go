package clustertest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/testkit/needs"
)

// fillEtcd writes about 8 MiB: keys of several versions, odd bytes, and a lease.
func fillEtcd(t *testing.T, etcd *clientv3.Client) clientv3.LeaseID {
	t.Helper()
	ctx := testContext(t)
	lease, err := etcd.Grant(ctx, 3600)
	require.NoError(t, err)
	for batch := range 25 {
		steps := []clientv3.Op{
			clientv3.OpPut("\x00", fmt.Sprint(batch)),
			clientv3.OpPut("\xff\xff", "", clientv3.WithLease(lease.ID)),
			clientv3.OpDelete(fmt.Sprintf("key/%02d/00", batch-1)),
		}
		for i := range 100 {
			steps = append(steps, clientv3.OpPut(fmt.Sprintf("key/%02d/%02d", batch%20, i), strings.Repeat(rand.Text(), 160)))
		}
		_, err := etcd.Txn(ctx).Then(steps...).Commit()
		require.NoError(t, err)
	}
	return lease.ID
}

func requireSameKeys(t *testing.T, source, copied *clientv3.Client) {
	t.Helper()
	want, err := source.Get(testContext(t), "\x00", clientv3.WithFromKey())
	require.NoError(t, err)
	got, err := copied.Get(testContext(t), "\x00", clientv3.WithFromKey())
	require.NoError(t, err)
	require.Equal(t, want.Header.GetRevision(), got.Header.GetRevision())
	require.Equal(t, len(want.Kvs), len(got.Kvs))
	for i, kv := range want.Kvs {
		require.True(t, proto.Equal(kv, got.Kvs[i]), "key %q differs", kv.GetKey())
	}
}

// gate relays to a server, and holds each connection's answers after the first
// 2 MiB until it is opened.
type gate struct {
	addr string
	held atomic.Int32
	open func()
}

func startGate(t *testing.T, server string) *gate {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	opened := make(chan struct{})
	g := &gate{addr: listener.Addr().String(), open: sync.OnceFunc(func() { close(opened) })}
	t.Cleanup(func() {
		g.open()
		_ = listener.Close()
	})
	relay := func(near net.Conn) {
		defer near.Close()
		far, err := net.Dial("tcp", server)
		if err != nil {
			return
		}
		defer far.Close()
		go func() { _, _ = io.Copy(far, near) }()
		if _, err := io.CopyN(near, far, 2<<20); err == nil {
			g.held.Add(1)
			<-opened
			_, _ = io.Copy(near, far)
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			go relay(near)
		}
	}()
	return g
}

func TestImportSurvivesAKillAndACompaction(t *testing.T) {
	t.Parallel()
	addr := startReferenceEtcd(t)
	etcd, gate := clientv3To(t, addr), startGate(t, addr)
	lease := fillEtcd(t, etcd)
	// Snapshots are taken all through the import.
	c := startCluster(t, 3, "--snapshot-count=3")
	copied := clientv3To(t, c.Endpoints()...)

	killed := start(t, c.muster("import", "--from", gate.addr))
	eventually(t, "the import is half-way", func() bool { return gate.held.Load() == 1 })
	killed.Kill()
	c.KillAll()
	c.restart()
	c.waitConverged()
	nothing, err := copied.Get(testContext(t), "\x00", clientv3.WithFromKey())
	require.NoError(t, err)
	require.Zero(t, nothing.Count)
	require.EqualValues(t, 1, nothing.Header.GetRevision())

	waiting := start(t, c.muster("get", "--wait", "late"))
	again := start(t, c.muster("import", "--timeout=0", "--from", gate.addr))
	eventually(t, "the import is half-way", func() bool { return gate.held.Load() == 2 })
	put, err := etcd.Put(testContext(t), "late", "but in time")
	require.NoError(t, err)
	_, err = etcd.Compact(testContext(t), put.Header.GetRevision())
	require.NoError(t, err)
	gate.open()
	require.Contains(t, again.succeed(), fmt.Sprintf("revision %d:", put.Header.GetRevision()))
	require.Contains(t, again.Stderr(), "starting over")
	require.Equal(t, "but in time\n", waiting.succeed())

	c.KillAll()
	c.restart()
	c.waitConverged()
	requireSameKeys(t, etcd, copied)
	left, err := copied.TimeToLive(testContext(t), lease, clientv3.WithAttachedKeys())
	require.NoError(t, err)
	require.EqualValues(t, 3600, left.GrantedTTL)
	require.Equal(t, [][]byte{[]byte("\xff\xff")}, left.Keys)
}

// selfSigned writes a certificate that serves as authority, server and client.
func selfSigned(t *testing.T) (certFile, keyFile string, config *tls.Config) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	certFile, keyFile = filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	require.NoError(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	require.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	pair, err := tls.LoadX509KeyPair(certFile, keyFile)
	require.NoError(t, err)
	config = &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(pair.Leaf)
	return certFile, keyFile, config
}

func TestImportFromAnEtcdWithTLSAndAPassword(t *testing.T) {
	t.Parallel()
	cert, key, config := selfSigned(t)
	url := "https://" + freeAddr(t)
	start(t, exec.Command(needs.Program(t, "etcd"), append(loneEtcdFlags(t.TempDir(), url, freeAddr(t)),
		"--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert, "--client-cert-auth", "--bcrypt-cost=4")...))
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{url}, TLS: config, Logger: zap.NewNop()})
	require.NoError(t, err)
	defer etcd.Close()
	ctx, password := testContext(t), rand.Text()
	succeeds := func(_ any, err error) { require.NoError(t, err) }
	lease, err := etcd.Grant(ctx, 3600)
	require.NoError(t, err)
	succeeds(etcd.Put(ctx, "k", "v", clientv3.WithLease(lease.ID)))
	succeeds(etcd.UserAdd(ctx, "root", password))
	succeeds(etcd.UserAdd(ctx, "guest", password))
	succeeds(etcd.UserGrantRole(ctx, "root", "root"))
	succeeds(etcd.AuthEnable(ctx))

	c := startCluster(t, 1)
	importing := func(password string, flags ...string) outcome {
		args := append([]string{"import", "--from", url, "--from-cacert", cert, "--from-cert", cert, "--from-key", key}, flags...)
		return run(t, withEnv(c.muster(args...), "MUSTER_FROM_PASSWORD="+password))
	}
	for message, refused := range map[string]outcome{
		"give --from-user":            importing(""),
		"invalid user ID or password": importing(password+"x", "--from-user=root"),
		"allowed to read every key":   importing(password, "--from-user=guest"),
	} {
		require.Equal(t, 2, refused.status, refused.stderr)
		require.Contains(t, refused.stderr, message)
		require.NotContains(t, refused.stderr, password)
	}
	passwordFile := filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(passwordFile, []byte("\uFEFF"+password+"\r\n"), 0o600))
	done := importing("", "--from-user=root", "--from-password-file", passwordFile)
	require.Equal(t, "imported and checked revision 2: 1 keys (2 B), 1 leases\n", done.stdout, done.stderr)
}
