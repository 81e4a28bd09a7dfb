package serverflags

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// foreignGroup is flags of etcd that muster takes but does not act on.
type foreignGroup struct {
	// why completes a log line or an error about any of them.
	why string
	// refused flags stop the member, unless they are empty, false or harmless.
	refused  bool
	harmless string
	// values and switches are names with spaces between. A switch needs no value.
	values, switches string
}

// foreignFlags is the rest of etcd 3.7's flags, and those of 3.4 and 3.5. A
// flag that only tunes a refused feature is ignored, as etcd ignores it while
// that feature is off.
var foreignFlags = []foreignGroup{
	{refused: true, why: "etcd has dropped it too; use --trusted-ca-file and --peer-trusted-ca-file",
		values: "ca-file peer-ca-file"},
	{refused: true, why: "muster issues tokens of its own, and takes no JWT", values: "auth-token", harmless: "simple"},
	{refused: true, why: "it would act at every start; stop the member and run 'muster recover' once",
		switches: "force-new-cluster"},
	{
		refused: true, why: "muster does not discover members, and would start alone; list them in --initial-cluster",
		values: "discovery discovery-endpoints discovery-token discovery-srv",
	},
	{refused: true, why: "a member is no proxy; see 'muster proxy'", values: "proxy", harmless: "off"},

	{why: "profiles have a socket of their own; see --listen-pprof", switches: "enable-pprof"},
	{why: "the JSON gateway passes on its caller's certificate, and needs none of its own",
		values: "client-cert-file client-key-file"},
	{why: "the log is kept in --data-dir", values: "wal-dir"},
	{why: "every write is synced", switches: "unsafe-no-fsync"},
	{why: "log files are not rotated; use logrotate's copytruncate", values: "log-rotation-config-json",
		switches: "enable-log-rotation"},
	{why: "etcd's v2 API is not served", values: "v2-deprecation experimental-enable-v2v3", switches: "enable-v2"},
	{why: "the JSON gateway is always on, and sends no CORS headers", values: "cors", switches: "enable-grpc-gateway"},
	{
		why: "muster has its own rules for elections and connections",
		values: `raft-read-timeout raft-write-timeout grpc-keepalive-min-time grpc-keepalive-interval
			grpc-keepalive-timeout`,
		switches: "initial-election-tick-advance pre-vote socket-reuse-port socket-reuse-address",
	},
	{
		why: "it tunes etcd's storage",
		values: `max-snapshots max-wals snapshot-catchup-entries backend-batch-interval backend-batch-limit
			backend-bbolt-freelist-type compaction-batch-limit compaction-sleep-interval
			bootstrap-defrag-threshold-megabytes compact-hash-check-time`,
		switches: "memory-mlock experimental-initial-corrupt-check experimental-compact-hash-check-enabled",
	},
	{
		why: "it concerns etcd's own logs, metrics or traces",
		values: `logger log-package-levels metrics warning-apply-duration warning-unary-request-duration
			distributed-tracing-address distributed-tracing-service-name distributed-tracing-instance-id
			distributed-tracing-sampling-rate`,
		switches: "debug enable-distributed-tracing",
	},
	{
		why: "it tunes a feature that muster does not have",
		values: `bcrypt-cost discovery-fallback discovery-proxy discovery-srv-name discovery-dial-timeout
			discovery-request-timeout discovery-keepalive-time discovery-keepalive-timeout discovery-cert
			discovery-key discovery-cacert discovery-user discovery-password proxy-failure-wait proxy-refresh-interval
			proxy-dial-timeout proxy-write-timeout proxy-read-timeout feature-gates max-learners downgrade-check-time`,
		switches: `discovery-insecure-transport discovery-insecure-skip-tls-verify strict-reconfig-check
			experimental-enable-lease-checkpoint experimental-enable-lease-checkpoint-persist
			experimental-txn-mode-write-with-shared-buffer experimental-stop-grpc-service-on-defrag`,
	},
}

// formerNames maps what flags were called up to etcd 3.5 to what they are called now.
var formerNames = func() map[string]string {
	names := map[string]string{"log-output": "log-outputs"}
	for name := range strings.FieldsSeq(`watch-progress-notify-interval snapshot-catchup-entries
		backend-bbolt-freelist-type compaction-batch-limit compaction-sleep-interval
		bootstrap-defrag-threshold-megabytes corrupt-check-time compact-hash-check-time memory-mlock
		warning-apply-duration warning-unary-request-duration enable-distributed-tracing
		distributed-tracing-address distributed-tracing-service-name distributed-tracing-instance-id
		distributed-tracing-sampling-rate peer-skip-client-san-verification max-learners downgrade-check-time`) {
		names["experimental-"+name] = name
	}
	return names
}()

func (g foreignGroup) names() []string { return strings.Fields(g.values + " " + g.switches) }

// addForeignFlags adds them out of sight of --help, and lets flags go by their former names.
func addForeignFlags(flags *pflag.FlagSet) {
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if current, renamed := formerNames[name]; renamed {
			name = current
		}
		return pflag.NormalizedName(name)
	})
	for _, group := range foreignFlags {
		for name := range strings.FieldsSeq(group.values) {
			flags.String(name, "", "")
		}
		for name := range strings.FieldsSeq(group.switches) {
			flags.Bool(name, false, "")
		}
		for _, name := range group.names() {
			flags.Lookup(name).Hidden = true
		}
	}
}

// judgeForeignFlags returns a line for each one that is ignored, or an error
// for all that are refused. Neither shows a value, which may be a secret.
func judgeForeignFlags(flags *pflag.FlagSet) (ignored []string, err error) {
	for _, group := range foreignFlags {
		var refused []string
		for _, name := range group.names() {
			switch flag := flags.Lookup(name); {
			case !flag.Changed:
			case !group.refused:
				ignored = append(ignored, fmt.Sprintf("ignoring --%s: %s", name, group.why))
			case !slices.Contains([]string{flag.DefValue, group.harmless}, flag.Value.String()):
				refused = append(refused, "--"+name)
			}
		}
		if refused != nil {
			err = errors.Join(err, fmt.Errorf("refusing %s: %s", strings.Join(refused, ", "), group.why))
		}
	}
	return ignored, err
}
