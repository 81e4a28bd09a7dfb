package serverflags

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/server/member"
)

// portFlags are etcd's TLS flags for one port.
type portFlags struct {
	// prefix begins the flags' names: "" or "peer-".
	prefix           string
	options          certs.ServerOptions
	certAuth, auto   bool
	allowedCN, hosts string
}

// add takes "client" or "peer".
func (f *portFlags) add(flags *pflag.FlagSet, who string) {
	naming := ", and on a member take a certificate's common name for its caller's user"
	if who == "peer" {
		f.prefix, naming = "peer-", ""
	}
	flags.StringVar(&f.options.CertFile, f.prefix+"cert-file", "",
		"the `file` with the certificate shown to "+who+"s; like every TLS file, it may be replaced at any time")
	flags.StringVar(&f.options.KeyFile, f.prefix+"key-file", "", "the `file` with that certificate's key")
	flags.StringVar(&f.options.CAFile, f.prefix+"trusted-ca-file", "",
		"require of "+who+"s a certificate from a CA in this `file`")
	flags.BoolVar(&f.certAuth, f.prefix+"client-cert-auth", false,
		"refuse to start without --"+f.prefix+"trusted-ca-file"+naming)
	flags.StringVar(&f.options.CRLFile, who+"-crl-file", "", "refuse the "+who+" certificates that this `file` revokes")
	flags.StringVar(&f.allowedCN, who+"-cert-allowed-cn", "",
		"admit only "+who+"s whose certificate has one of these comma-separated common `names`")
	flags.StringVar(&f.hosts, who+"-cert-allowed-hostname", "",
		"admit only "+who+"s whose certificate is valid for one of these comma-separated `hosts`")
	flags.BoolVar(&f.auto, f.prefix+"auto-tls", false, "show "+who+"s a self-signed certificate, if no file is given")
}

// settle returns nil for a port without TLS. It refuses flags that would promise
// more than the port does. where names the flag that has the port's addresses.
func (f *portFlags) settle(common *protocolFlags, where string, addresses ...string) (*certs.ServerOptions, error) {
	options, flag := f.options, "--"+f.prefix
	options.AllowedNames, options.AllowedHosts = splitNames(f.allowedCN), SplitList(f.hosts)
	checks := f.certAuth || options.CRLFile+f.allowedCN+f.hosts != ""
	switch secure := slices.ContainsFunc(addresses, isHTTPS); {
	case !secure && (checks || f.auto || options.CertFile+options.KeyFile+options.CAFile+options.CallerCertFile != ""):
		return nil, fmt.Errorf("TLS is configured, but %s has no https:// URL, so it would serve in the clear", where)
	case !secure:
		return nil, nil
	case (options.CertFile == "") != (options.KeyFile == ""):
		return nil, fmt.Errorf("%scert-file and %[1]skey-file must be given together", flag)
	case options.CertFile == "" && !f.auto:
		return nil,
			fmt.Errorf("an https:// URL in %s needs %scert-file and %[2]skey-file, or %[2]sauto-tls", where, flag)
	case checks && options.CAFile == "":
		return nil, fmt.Errorf("callers' certificates cannot be checked without %strusted-ca-file", flag)
	case options.CertFile == "" && options.CAFile != "" && f.prefix != "":
		return nil,
			errors.New("no CA signs the certificate of --peer-auto-tls, so --peer-trusted-ca-file would refuse every " +
				"member; use --peer-secret-file")
	case options.CertFile == "":
		options.SelfSigned = time.Duration(common.selfSignedYears) * 365 * 24 * time.Hour
	}
	return &options, common.apply(&options)
}

// splitNames splits at commas alone, since a common name may have spaces.
func splitNames(list string) (names []string) {
	for name := range strings.SplitSeq(list, ",") {
		if name = strings.TrimSpace(name); name != "" {
			names = append(names, name)
		}
	}
	return names
}

// protocolFlags hold for every port.
type protocolFlags struct {
	minVersion, maxVersion, suites string
	selfSignedYears                uint8
}

func (f *protocolFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.minVersion, "tls-min-version", "TLS1.2", "the oldest `version` to speak: TLS1.2 or TLS1.3")
	flags.StringVar(&f.maxVersion, "tls-max-version", "", "the newest `version` to speak (default TLS1.3)")
	flags.StringVar(&f.suites, "cipher-suites", "", "the comma-separated `suites` of TLS 1.2 to allow (default: Go's)")
	flags.Uint8Var(&f.selfSignedYears, "self-signed-cert-validity", 1,
		"the `years` for which a self-signed certificate is valid")
}

func completeTLSVersions(cmd *cobra.Command) {
	for _, name := range []string{"tls-min-version", "tls-max-version"} {
		cmdtree.CompleteFlag(cmd, name, cmdtree.Words("TLS1.2", "TLS1.3"))
	}
}

func (f *protocolFlags) apply(options *certs.ServerOptions) error {
	versions := map[string]uint16{"TLS1.2": tls.VersionTLS12, "TLS1.3": tls.VersionTLS13}
	options.MinVersion = versions[cmp.Or(f.minVersion, "TLS1.2")]
	options.MaxVersion = versions[cmp.Or(f.maxVersion, "TLS1.3")]
	if options.MinVersion == 0 || options.MaxVersion < options.MinVersion {
		return fmt.Errorf("--tls-min-version %q and --tls-max-version %q must each be TLS1.2 or TLS1.3, and in that "+
			"order", f.minVersion, f.maxVersion)
	}
	if f.selfSignedYears == 0 {
		return errors.New("--self-signed-cert-validity must be at least 1")
	}
	for _, name := range SplitList(f.suites) {
		safe := tls.CipherSuites()
		// etcd also takes the ChaCha20 suites' older names, which lack the hash.
		i := slices.IndexFunc(safe, func(suite *tls.CipherSuite) bool {
			return suite.Name == name || suite.Name == name+"_SHA256"
		})
		if i < 0 {
			return fmt.Errorf("--cipher-suites has %q, which is unknown or no longer safe", name)
		}
		options.CipherSuites = append(options.CipherSuites, safe[i].ID)
	}
	return nil
}

// securityFlags are a member's flags for TLS and for its peer port.
type securityFlags struct {
	clients, peers portFlags
	protocol       protocolFlags
	member.Security
}

func addSecurityFlags(flags *pflag.FlagSet) *securityFlags {
	f := &securityFlags{}
	f.clients.add(flags, "client")
	f.peers.add(flags, "peer")
	f.protocol.add(flags)
	flags.Lookup("client-cert-auth").Usage = "take the common name of a client's certificate for its user; needs " +
		"--trusted-ca-file"
	flags.StringVar(&f.peers.options.CallerCertFile, "peer-client-cert-file", "",
		"the `file` with the certificate for calling peers (default: --peer-cert-file)")
	flags.StringVar(&f.peers.options.CallerKeyFile, "peer-client-key-file", "",
		"the `file` with that certificate's key")
	flags.BoolVar(&f.PeerAnyHost, "peer-skip-client-san-verification", false,
		"admit any certificate of the peers' CA, even one that is for no member's host")
	flags.StringVar(&f.PeerSecretFile, "peer-secret-file", "",
		"require members to prove the secret in this `file` to each other")
	flags.BoolVar(&f.AllowOpenPeerPort, "unsafe-open-peer-port", false,
		"allow access control although the peer port takes anyone for a member")
	flags.BoolVar(&f.AllowOpenJobs, "unsafe-open-jobs", false,
		"take jobs and agents from other hosts and users although access control is off")
	flags.BoolVar(&f.OwnerOnly, "owner-only", false,
		"on loopback, refuse every connection of this machine's other users, but root's")
	AddHostWhitelist(flags, &f.HostWhitelist)
	return f
}

// settle needs the addresses of cfg.
func (f *securityFlags) settle(cfg *member.Config) (err error) {
	cfg.Security = f.Security
	// As in etcd. A CA that merely opens the port may sign any name, root included.
	cfg.Security.IgnoreCertificateNames = !f.clients.certAuth
	clients := slices.Concat(cfg.ListenClients, cfg.ListenHTTP, cfg.ListenMetrics)
	if cfg.Security.ClientTLS, err = f.clients.settle(&f.protocol, "--listen-client-urls", clients...); err != nil {
		return err
	}
	peers := slices.Clone(cfg.ListenPeers)
	for _, peer := range cfg.Server.InitialCluster {
		// The cluster may still have the others on record as they were before it had TLS.
		if peer.Name == cfg.Server.Name || !isHTTPS(peers[0]) {
			peers = append(peers, peer.URLs...)
		}
	}
	if i := slices.IndexFunc(peers, func(url string) bool { return isHTTPS(url) != isHTTPS(peers[0]) }); i >= 0 {
		return fmt.Errorf("the peer URLs %s mix http and https; members speak TLS to all their peers or to none",
			member.URLs([]string{peers[0], peers[i]}))
	}
	cfg.Security.PeerTLS, err = f.peers.settle(&f.protocol, "--listen-peer-urls", cfg.ListenPeers...)
	return err
}

// ProxyTLS is the flags for TLS on a proxy's --listen, which are those of a member's client port.
type ProxyTLS struct {
	port     portFlags
	protocol protocolFlags
}

// AddProxyTLS adds them to cmd.
func AddProxyTLS(cmd *cobra.Command) *ProxyTLS {
	f := &ProxyTLS{}
	cmdtree.Section(cmd.Flags(), "Flags for TLS on --listen", func(flags *pflag.FlagSet) {
		f.port.add(flags, "client")
		f.protocol.add(flags)
	})
	completeTLSVersions(cmd)
	return f
}

// Options returns nil if address has no TLS.
func (f *ProxyTLS) Options(address string) (*certs.ServerOptions, error) {
	return f.port.settle(&f.protocol, "--listen", address)
}
