package operator

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/tools/importer"
	"github.com/muster/muster/internal/util/cmdtree"
)

const (
	importStepTimeout = 30 * time.Second
	passwordVariable  = "MUSTER_FROM_PASSWORD"
)

func NewImportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import --from ETCD_ENDPOINTS",
		Short: "Copy a live etcd into an empty cluster",
		Long: `Copy one revision of a live etcd into an empty cluster, and check the copy.

Keys keep their revisions and versions, and leases their ids and remaining time. History,
users and roles are not copied. Stop etcd's writers first: later writes are left behind.
The copy appears all at once, so an interrupted import can simply be run again.`,
		Example: `  muster import --from etcd1:2379,etcd2:2379 --endpoints m1:2379,m2:2379,m3:2379
  muster import --from https://etcd1:2379 --from-cacert ca.pem --from-user root --from-password-file password.txt`,
	}
	flags := clikit.AddClientFlags(cmd, importStepTimeout)
	from := addSourceFlags(cmd)
	cmd.Flags().Lookup("timeout").Usage = "give up on any one step after this long; 0 means never"
	var source importer.Source
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if source, err = from.source(); err != nil {
			return cmdtree.Usagef(cmd, "%w", err)
		}
		return nil
	}
	cmd.RunE = flags.RunInSteps(func(ctx context.Context, c *client.Client, _ []string) error {
		if from.user != "" || from.certFile != "" {
			asking, cancel := flags.Bound(ctx)
			defer cancel()
			if guarded, err := c.AuthEnabled(asking); err == nil && !guarded { // the import reports a failure
				clikit.Notef(cmd, "warning: etcd's access control is not copied; whoever can reach muster can read "+
					"and write these keys")
			}
		}
		result, err := importer.Run(ctx, importer.Config{
			From: source, To: c, Timeout: flags.Timeout, Progress: clikit.ProgressNotes(cmd),
		})
		switch {
		case errors.Is(err, importer.ErrSourceDown):
			return clikit.WithStatus(clikit.ExitNoCluster, err)
		case errors.Is(err, importer.ErrMismatch):
			return clikit.WithStatus(clikit.ExitNo, err)
		case err != nil:
			return err
		}
		return printImport(cmd, result)
	})
	return cmd
}

func printImport(cmd *cobra.Command, result importer.Result) error {
	if result.SourceRevision == 0 {
		clikit.Notef(cmd,
			"warning: etcd no longer answers, so it may have taken writes after revision %d", result.Revision)
	} else if result.SourceRevision > result.Revision {
		clikit.Notef(cmd, "warning: etcd has moved on to revision %d; its changes after %d are not in the copy",
			result.SourceRevision, result.Revision)
	}
	return clikit.PrintResult(cmd, result, "imported and checked revision %d: %d keys (%s), %d leases",
		result.Revision, result.Keys, humanize.IBytes(uint64(result.Bytes)), result.Leases)
}

// sourceFlags say how to reach the etcd to import from.
type sourceFlags struct{ endpoints, caFile, certFile, keyFile, user, passwordFile string }

func addSourceFlags(cmd *cobra.Command) *sourceFlags {
	f := &sourceFlags{}
	flags := cmd.Flags()
	flags.StringVar(&f.endpoints, "from", "", "etcd's `members`, as comma-separated host:port or URLs")
	flags.StringVar(&f.caFile, "from-cacert", "", "verify etcd with the certificates in this PEM `file`")
	flags.StringVar(&f.certFile, "from-cert", "", "present to etcd the certificate in this PEM `file`")
	flags.StringVar(&f.keyFile, "from-key", "", "the PEM `file` with that certificate's key")
	flags.StringVar(&f.user, "from-user", "", "log in to etcd under this `name`")
	flags.StringVar(&f.passwordFile, "from-password-file", "",
		"the `file` with that user's password (default: the password is $"+passwordVariable+")")
	return f
}

// source quotes nothing that may hold a password.
func (f *sourceFlags) source() (source importer.Source, err error) {
	if strings.Contains(f.endpoints, "@") || strings.Contains(f.user, ":") {
		return source, errors.New("anyone on this host can read a command line: give the name in --from-user, and " +
			"the password in --from-password-file or " + passwordVariable)
	}
	secure, plain := f.caFile+f.certFile+f.keyFile != "", false
	for _, endpoint := range serverflags.SplitList(f.endpoints) {
		address, https := strings.CutPrefix(strings.TrimSuffix(endpoint, "/"), "https://")
		address, http := strings.CutPrefix(address, "http://")
		if _, port, err := net.SplitHostPort(address); err != nil || port == "" || strings.Contains(address, "/") {
			return source, fmt.Errorf("--from %q is neither HOST:PORT nor an http or https URL with a port", endpoint)
		}
		source.Endpoints = append(source.Endpoints, address)
		secure = secure || https
		plain = plain || http
	}
	switch {
	case source.Endpoints == nil:
		return source, errors.New("name the etcd to copy with --from")
	case secure && plain:
		return source, errors.New("--from has an http:// URL, but https:// or a certificate asks for TLS")
	case secure:
		if source.TLS, err = f.tls(); err != nil {
			return source, err
		}
	}
	source.User = f.user
	source.Password, err = f.password()
	return source, err
}

func (f *sourceFlags) password() (password string, err error) {
	switch {
	case f.user == "" && f.passwordFile != "":
		return "", errors.New("--from-password-file needs --from-user")
	case f.user == "":
		return "", nil
	case f.passwordFile == "":
		password = os.Getenv(passwordVariable)
	default:
		if password, err = clikit.ReadPassword(f.passwordFile); err != nil {
			return "", fmt.Errorf("--from-password-file: %w", err)
		}
	}
	if password = strings.TrimRight(password, "\r\n"); password == "" {
		return "", errors.New("--from-user needs a password, in --from-password-file or " + passwordVariable)
	}
	return password, nil
}

func (f *sourceFlags) tls() (*tls.Config, error) {
	if (f.certFile == "") != (f.keyFile == "") {
		return nil, errors.New("--from-cert and --from-key must name a certificate and its key")
	}
	files, err := certs.NewClient(certs.ClientOptions{CAFile: f.caFile, CertFile: f.certFile, KeyFile: f.keyFile})
	if err != nil {
		return nil, fmt.Errorf("--from-cacert, --from-cert or --from-key: %w", err)
	}
	return files.Config(), nil
}
