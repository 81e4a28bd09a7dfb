package serverflags

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

const hostWhitelistFlag = "host-whitelist"

// AddHostWhitelist adds etcd's --host-whitelist.
func AddHostWhitelist(flags *pflag.FlagSet, names *[]string) {
	flags.Var((*hostList)(names), hostWhitelistFlag,
		"further comma-separated domain names by which plain HTTP may reach this server; * for any")
}

type hostList []string

func (l *hostList) Type() string   { return "names" }
func (l *hostList) String() string { return strings.Join(*l, ",") }

func (l *hostList) Set(list string) error {
	*l = SplitList(list)
	for _, name := range *l {
		if name != "*" && strings.Contains(name, "*") {
			return fmt.Errorf("%q is a pattern; list each name in full, or give * alone for any", name)
		}
	}
	return nil
}
