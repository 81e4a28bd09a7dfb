package serverflags

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/internal/util/textfile"
	"github.com/muster/muster/internal/util/yamlcheck"
)

// AllowSingleDash lets `muster serve` take -name for --name, as etcd does.
func AllowSingleDash(args []string) []string {
	if len(args) == 0 || args[0] != "serve" {
		return args
	}
	serve := &cobra.Command{}
	AddMember(serve)
	args, flags := slices.Clone(args), serve.Flags()
	for i := 1; i < len(args) && strings.HasPrefix(args[i], "-"); i++ {
		name := strings.TrimLeft(args[i], "-")
		if len(name) > 1 {
			args[i] = "--" + name
		}
		if flag := flags.Lookup(name); flag != nil && flag.NoOptDefVal == "" {
			i++ // its value, which may begin with a dash too
		}
	}
	return args
}

const configFileFlag = "config-file"

// isSetting tells a member's flags from those that cobra adds. ETCD_VERSION, for
// one, is set by many an image.
func isSetting(flag *pflag.Flag) bool {
	return flag != nil && flag.Name != "help" && flag.Name != "version" && flag.Name != configFileFlag
}

// etcdVariable is an ETCD_* variable that is not empty.
type etcdVariable struct {
	name, value string
	flag        *pflag.Flag // nil if it names none
}

func etcdVariables(flags *pflag.FlagSet) (variables []etcdVariable) {
	for _, setting := range slices.Sorted(slices.Values(os.Environ())) {
		name, value, _ := strings.Cut(setting, "=")
		// An environment file saved on Windows leaves a CR on each value.
		value = strings.TrimSpace(value)
		if rest, ours := strings.CutPrefix(name, "ETCD_"); ours && value != "" {
			variables = append(variables,
				etcdVariable{name, value, flags.Lookup(strings.ToLower(strings.ReplaceAll(rest, "_", "-")))})
		}
	}
	return variables
}

// setFromEtcdVariables gives each flag that is not on the command line its variable.
func setFromEtcdVariables(flags *pflag.FlagSet) (notes []string, err error) {
	for _, v := range etcdVariables(flags) {
		if v.flag == nil {
			notes = append(notes, "ignoring the variable "+v.name+": it names no flag")
		} else if isSetting(v.flag) && !v.flag.Changed {
			if failure := flags.Set(v.flag.Name, v.value); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", v.name, failure))
			}
		}
	}
	return notes, err
}

// givenSettings names the flags and variables that are set.
func givenSettings(flags *pflag.FlagSet) (names []string) {
	flags.Visit(func(flag *pflag.Flag) {
		if isSetting(flag) {
			names = append(names, "--"+flag.Name)
		}
	})
	for _, v := range etcdVariables(flags) {
		if isSetting(v.flag) {
			names = append(names, v.name)
		}
	}
	return names
}

func configFilePath(flags *pflag.FlagSet) string {
	return cmp.Or(flags.Lookup(configFileFlag).Value.String(), strings.TrimSpace(os.Getenv("ETCD_CONFIG_FILE")))
}

// configBlocks has, for each nested block of a configuration file, what its
// keys' flags begin with. Keys at the top are the names of flags.
var configBlocks = map[string]string{
	"client-transport-security":      "",
	"peer-transport-security":        "peer-",
	"socket-options":                 "socket-",
	"discovery-config":               "discovery-",
	"discovery-config.client":        "discovery-",
	"discovery-config.client.secure": "discovery-",
	"discovery-config.client.auth":   "discovery-",
}

// irregularKeys are the nested keys whose flags are named otherwise.
var irregularKeys = map[string]string{
	"client-transport-security.allowed-cn":                   "client-cert-allowed-cn",
	"client-transport-security.allowed-hostname":             "client-cert-allowed-hostname",
	"client-transport-security.skip-client-san-verification": "peer-skip-client-san-verification",
	"peer-transport-security.allowed-cn":                     "peer-cert-allowed-cn",
	"peer-transport-security.allowed-hostname":               "peer-cert-allowed-hostname",
	"discovery-config.client.auth.username":                  "discovery-user",
}

// setFromConfigFile reads etcd's configuration file. JSON is YAML too.
func setFromConfigFile(flags *pflag.FlagSet, path string) error {
	text, err := textfile.Read(path, textfile.MiB)
	if err != nil {
		return fmt.Errorf("cannot read the configuration file: %w", err)
	}
	var root yaml.Node
	if err = yaml.Unmarshal(text, &root); err == nil {
		const maxNodes = 2000 // several times what a file with every setting has
		err = yamlcheck.Check(&root, maxNodes)
	}
	if err == nil && len(root.Content) > 0 {
		err = setFromBlock(flags, "", root.Content[0])
	}
	if err != nil {
		return fmt.Errorf("configuration file %s: %w", path, err)
	}
	return nil
}

func setFromBlock(flags *pflag.FlagSet, block string, node *yaml.Node) (err error) {
	if node.Kind != yaml.MappingNode && node.ShortTag() != "!!null" {
		return fmt.Errorf("line %d: %s must consist of 'key: value' pairs", node.Line, cmp.Or(block, "the file"))
	}
	var entries map[string]yaml.Node
	if err := node.Decode(&entries); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		value, lower := new(entries[key]), strings.ToLower(key) // etcd ignores case
		line, path := value.Line, strings.TrimPrefix(block+"."+lower, ".")
		value = cmp.Or(value.Alias, value)
		flag := flags.Lookup(cmp.Or(irregularKeys[path], configBlocks[block]+lower))
		if _, nested := configBlocks[path]; nested {
			err = errors.Join(err, setFromBlock(flags, path, value))
		} else if !isSetting(flag) {
			// etcd passes over it, but it may be a misspelt cert-file.
			err = errors.Join(err,
				fmt.Errorf("line %d: %q is not a setting of etcd's or muster's; correct or remove it", line, path))
		} else if failure := setFromValue(flags, flag, value); failure != nil {
			err = errors.Join(err, fmt.Errorf("line %d: %s: %w", line, path, failure))
		}
	}
	return err
}

func setFromValue(flags *pflag.FlagSet, flag *pflag.Flag, value *yaml.Node) error {
	text := strings.TrimSpace(value.Value)
	var number float64
	switch kind := flag.Value.Type(); {
	case value.Kind == yaml.MappingNode:
		return errors.New("give a value or a list, not a block")
	case value.Kind == yaml.SequenceNode:
		var items []string
		if err := value.Decode(&items); err != nil {
			return err
		}
		text = strings.Join(items, ",")
	case value.ShortTag() == "!!null":
		return nil
	case kind != "string" && kind != "bool" && value.Decode(&number) == nil:
		// Templates write 10000 as 1e+04, and a duration is in nanoseconds.
		if text = strconv.FormatFloat(number, 'f', -1, 64); kind == "duration" {
			text += "ns"
		}
	case kind == "bool":
		var on bool
		if value.Decode(&on) == nil { // yes, no, on and off as well
			text = fmt.Sprint(on)
		}
	}
	if text == "" {
		return nil
	}
	return flags.Set(flag.Name, text)
}
