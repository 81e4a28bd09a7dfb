package tools

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/report"
	"github.com/muster/muster/internal/util/safetext"
)

// checkPage finds out before the run whether the report can be written, and changes nothing.
func (f *chaosFlags) checkPage() error {
	if f.page == "" {
		return nil
	}
	file, err := os.OpenFile(f.page, os.O_WRONLY, 0)
	if errors.Is(err, os.ErrNotExist) {
		if file, err = os.OpenFile(f.page, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			defer os.Remove(f.page)
		}
	}
	if err != nil {
		return err
	}
	return file.Close()
}

func (f *chaosFlags) writePage(cmd *cobra.Command, result *chaos.Result, replay string) error {
	if f.page == "" {
		return nil
	}
	file, err := os.Create(f.page)
	if err != nil {
		return err
	}
	if err := errors.Join(report.Write(file, result, replay), file.Close()); err != nil {
		return fmt.Errorf("cannot write the report: %w", err)
	}
	clikit.Notef(cmd, "the report is in %s", f.page)
	return nil
}

func printVerdict(cmd *cobra.Command, result *chaos.Result) error {
	if clikit.WantsJSON(cmd) {
		type finding struct {
			Promise string `json:"promise"`
			Verdict string `json:"verdict"`
			Detail  string `json:"detail"`
		}
		var findings []finding
		for _, found := range result.Findings {
			findings = append(findings, finding{found.Promise, found.Verdict.String(), found.Detail})
		}
		answered, unknown := result.Calls()
		return clikit.PrintJSON(cmd, map[string]any{
			"verdict": result.Verdict().String(), "seed": result.Config.Seed, "seconds": result.Length.Seconds(),
			"faults": len(result.Faults), "answered": answered, "unknown": unknown, "findings": findings,
		})
	}
	var text strings.Builder
	for _, found := range result.Findings {
		fmt.Fprintln(&text,
			strings.TrimSpace(fmt.Sprintf("%-12s  %-32s  %s", found.Verdict, found.Promise, abridge(found.Detail))))
	}
	return clikit.PrintLine(cmd, "%s",
		safetext.Lines(fmt.Sprintf("%s%s: %s", &text, strings.ToUpper(result.Verdict().String()), result.Summary())))
}

// abridge keeps a finding's first line, and the end of the log that may follow it.
// The report has all of it.
func abridge(detail string) string {
	const logLines = 5
	lines := strings.Split(strings.TrimSpace(detail), "\n")
	return strings.Join(slices.Delete(lines, 1, max(len(lines)-logLines, 1)), "\n    ")
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// replayLine is the command line with its seed, quoted for a shell.
func replayLine(cmd *cobra.Command, args []string) string {
	words := []string{"muster", "chaos"}
	cmd.Flags().Visit(func(flag *pflag.Flag) { words = append(words, "--"+flag.Name+"="+flag.Value.String()) })
	if len(args) > 0 {
		words = append(append(words, "--"), args...)
	}
	for i, word := range words {
		if !plainWord.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}
